"""Bad arguments, bad steps and divergence end in an error that says where, and spoil nothing."""

import math
import re

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import C51, PCL, CLearning, DoubleDQN, QTOpt, Rainbow
from tests.contract.tasks import (
    EachStep,
    Task,
    build,
    every_agent,
    every_family,
    every_q_learner,
    task,
    vec_task,
    weights,
)

OUT_OF_RANGE = {
    "gamma": [1.5, -0.1],
    "tau": [5, -1],
    "batch_size": [0, 2.5],
    "n_steps": [0],
    "buffer_size": [0, math.inf],
    "learning_rate": [-1e-3, math.inf],
    "learning_starts": [-1],
    "train_freq": [0, (1, "epoch"), (1, "step", 2), ()],
    "gradient_steps": [-2],
    "target_update_interval": [-1],
    "stats_window_size": [0],
    "compile_update": ["yes"],
    "exploration_fraction": [-1],
    "exploration_initial_eps": [2],
    "exploration_final_eps": [-1],
    "max_grad_norm": [0],
    "priority_alpha": [-1],
    "priority_beta": [2],
    "target_mode": ["tripple"],
    "target_lag": [0],
    "conservatism": [-1],
    "correction_coef": [2],
    "max_ratio": [0],
}
AUTOMATIC = (
    "learning_rate",
    "learning_starts",
    "batch_size",
    "train_freq",
    "gradient_steps",
    "n_steps",
    "exploration_fraction",
)


@every_agent
def test_an_impossible_argument_is_refused_by_name_at_construction(agent):
    known = vars(build(agent)).keys() | {"stats_window_size"}
    automatic = (*AUTOMATIC, "tau", "target_update_interval") if issubclass(agent, QTOpt) else AUTOMATIC
    for name in sorted(known & OUT_OF_RANGE.keys()):
        for value in (*OUT_OF_RANGE[name], math.nan, "many", *([] if name in automatic else [None])):
            with pytest.raises(ValueError, match=f"^{name} must be"):
                build(agent, **{name: value})


def test_the_error_gives_the_range_and_the_value():
    with pytest.raises(ValueError, match=re.escape("gamma must be a number in [0, 1], but got 1.5.")):
        build(Rainbow, gamma=1.5)


@every_agent
def test_counts_may_be_written_as_floats(agent):
    model = build(agent, buffer_size=1e2, batch_size=np.float32(4), learning_starts=8.0, seed=np.int64(1)).learn(1.2e1)
    assert (model.buffer_size, model.num_timesteps, model._n_updates) == (100, 12, 1)
    assert type(model.batch_size) is int


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (C51, {"policy_kwargs": {"v_min": 1, "v_max": 1}}, "v_min must be below v_max"),
        (C51, {"policy_kwargs": {"v_min": 1}}, "both v_min and v_max"),
        (C51, {"loss": "mse"}, "scalar heads"),
        (DoubleDQN, {"policy_kwargs": {"n_atoms": 5}}, "n_atoms means nothing"),
        (DoubleDQN, {"loss": "hubert"}, "loss must be one of"),
        (DoubleDQN, {"loss": "no.such.loss"}, "loss='no.such.loss' is not the dotted path"),
        (DoubleDQN, {"target_mode": "clipped"}, "target_mode must be"),
        (DoubleDQN, {"policy": "MLPPolicy"}, "Did you mean 'MlpPolicy'"),
        (DoubleDQN, {"policy": "stable_baselines3.sac.MlpPolicy"}, "policy must be"),
        (DoubleDQN, {"policy": "CnnPolicy"}, "Use MlpPolicy"),
        (DoubleDQN, {"seed": -1}, "seed must be"),
        (DoubleDQN, {"policy_kwargs": {"net_arch": 64}}, "net_arch must be a list"),
        (DoubleDQN, {"replay_buffer_class": dict}, "replay_buffer_class must be"),
        (DoubleDQN, {"replay_buffer_kwargs": {"n_steps": 3}}, "Pass n_steps to DoubleDQN"),
        (Rainbow, {"replay_buffer_class": ReplayBuffer, "n_steps": 3}, "n_steps=3 or prioritized_replay"),
        (Rainbow, {"policy_kwargs": {"duelling": True}}, "Did you mean 'dueling'"),
        (QTOpt, {"policy_kwargs": {"n_elites": 100}}, "n_elites must be"),
        (QTOpt, {"action_noise": "normal"}, "action_noise must be"),
        (QTOpt, {"action_noise": NormalActionNoise(np.zeros(4), np.ones(4))}, "action_noise gives 4 .* has 2"),
        (CLearning, {"replay_buffer_kwargs": {"state_dims": 2}}, "Did you mean 'state_dim'"),
        (CLearning, {"exploration_final_eps": 2}, "exploration_final_eps"),
        (PCL, {"n_steps": None}, "n_steps must be"),
        (C51, {"policy_kwargs": {"normalize_values": True}}, "is for scalar heads"),
        (CLearning, {"gamma": 1}, "gamma must be"),
    ],
)
def test_a_setting_that_cannot_work_is_explained(agent, options, message):
    with pytest.raises(ValueError, match=message):
        build(agent, **options)


@every_family
def test_learn_refuses_what_it_cannot_do(agent):
    for arguments, message in [((-1,), "total_timesteps"), ((10, None, 0), "log_interval")]:
        with pytest.raises(ValueError, match=message):
            build(agent).learn(*arguments)
    with pytest.raises(ValueError, match="only with one env"):
        build(agent, vec_task(agent, n_envs=2), train_freq=(1, "episode"))
    with pytest.raises(ValueError, match="needs an env"):
        agent("MlpPolicy", None)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (C51, {"policy_kwargs": {"n_atoms": 2049}}, r"n_atoms .*2,048"),
        (C51, {"policy_kwargs": {"n_atoms": 2048}, "batch_size": 65}, "batch_size x the square of n_atoms"),
        (DoubleDQN, {"policy_kwargs": {"head": "implicit", "n_quantiles": 2048}, "batch_size": 65}, "n_quantiles"),
        (QTOpt, {"policy_kwargs": {"target_action_samples": 10**6}, "batch_size": 64}, "target_action_samples"),
        (PCL, {"policy_kwargs": {"target_action_samples": 10**5}, "n_steps": 100}, "target_action_samples"),
        (QTOpt, {"policy_kwargs": {"n_action_samples": 10**10}}, "n_action_samples"),
    ],
)
def test_an_update_too_large_for_memory_is_refused_at_once(agent, options, message):
    with pytest.raises(ValueError, match=message):
        build(agent, **options)


def test_the_limits_lie_above_real_use():
    assert build(C51, batch_size=1024, policy_kwargs={"n_atoms": 501}).batch_size == 1024
    search = {"net_arch": [512], "target_action_samples": 256, "n_action_samples": 4096}
    assert build(QTOpt, batch_size=1024, policy_kwargs=search).batch_size == 1024


@every_agent
def test_a_buffer_too_large_for_memory_is_refused_with_its_size_and_the_way_out(agent):
    message = r"buffer_size=1,000,000,000 needs [\d,.]+ GB.*Lower buffer_size.*optimize_memory_usage"
    with pytest.raises(ValueError, match=message):
        build(agent, "image", buffer_size=10**9)


def test_one_of_sb3s_buffers_too_large_for_memory_is_refused_too():
    with pytest.raises(ValueError, match=r"needs 11,520\.0 GB of memory.*Lower buffer_size.*default buffer"):
        build(DoubleDQN, "image", buffer_size=10**9, replay_buffer_class=ReplayBuffer)


class Faulty(gym.Wrapper):
    """Gives ``value`` once, in its ``step``-th step or the reset after it."""

    def __init__(self, env, where, step, value):
        super().__init__(env)
        self.where, self.left, self.value = where, step, value

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return self._spoil("reset", observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.left -= 1
        return self._spoil("observation", observation), self._spoil("reward", reward), *rest

    def _spoil(self, where, given):
        if where != self.where or self.left:
            return given
        self.where = None
        return given | {"position": np.full(2, self.value)} if isinstance(given, dict) else given + self.value


def faulty_pair(agent, kind, *fault):
    return DummyVecEnv([lambda: task(agent, kind), lambda: Faulty(task(agent, kind), *fault)])


@every_agent
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize(
    ("where", "step", "value", "what"),
    [
        ("reward", 7, math.nan, "reward"),
        ("observation", 7, -math.inf, "observation"),
        ("observation", 10, math.nan, "final observation"),
        ("reset", 10, math.inf, "observation"),
    ],
)
def test_a_non_finite_step_names_env_and_step_and_spoils_nothing(agent, normalized, where, step, value, what):
    env = faulty_pair(agent, "vector", where, step, value)
    env = VecNormalize(env) if normalized else env
    model = build(agent, env)
    with pytest.raises(ValueError, match=f"Env 1 gave a non-finite {what} at step {2 * step}\\."):
        model.learn(100)
    assert model.replay_buffer.size() == step - 1

    model.learn(16, reset_num_timesteps=False)
    batch = model.replay_buffer.sample(500, env if normalized else None)
    assert all(t.isfinite().all() for t in (weights(model), batch.observations, batch.next_observations, batch.rewards))


@every_family
@pytest.mark.parametrize("normalized", [False, True])
def test_a_non_finite_first_observation_is_refused(agent, normalized):
    env = faulty_pair(agent, "vector", "reset", 0, math.nan)
    model = build(agent, VecNormalize(env) if normalized else env)
    with pytest.raises(ValueError, match="Env 1 gave a non-finite observation on reset"):
        model.learn(16)
    assert weights(model.learn(16, reset_num_timesteps=False)).isfinite().all()


@every_family
def test_the_error_names_the_key_of_a_dict(agent):
    with pytest.raises(ValueError, match="observation under 'position' at step 4"):
        build(agent, faulty_pair(agent, "dict", "observation", 2, math.nan)).learn(16)


@every_agent
@pytest.mark.parametrize("fault", [lambda x: x.sum() * math.nan, lambda x: (x - x.detach()).abs().sqrt().sum()])
def test_a_non_finite_loss_or_gradient_names_the_update_and_keeps_the_weights(agent, fault):
    class Diverges(agent):
        def extra_losses(self, batch):
            return {"term": fault(next(self.policy.parameters())) if self._n_updates == 2 else th.zeros(())}

    def trained(model):
        return th.cat([p.detach().flatten() for p in model.policy.parameters() if p.requires_grad])

    model, history = build(agent), EachStep(trained)
    model.__class__ = Diverges
    with pytest.raises(ValueError, match="update 3 had a non-finite"):
        model.learn(28, history, log_interval=None)
    assert th.equal(trained(model), history.results[17])
    assert weights(model).isfinite().all()
    assert not th.equal(trained(model.learn(8, reset_num_timesteps=False)), history.results[17])


@every_q_learner
def test_an_absurd_learning_rate_ends_in_an_error_and_finite_weights(agent):
    model = build(agent, learning_rate=1e30, policy_kwargs={"net_arch": [8, 8]})
    with pytest.raises(ValueError, match="Training diverged"):
        model.learn(100)
    assert weights(model).isfinite().all()


def test_a_time_limit_with_no_final_observation_is_refused():
    class Forgetful(DummyVecEnv):
        def step_wait(self):
            *rest, infos = super().step_wait()
            return *rest, [{"TimeLimit.truncated": info["TimeLimit.truncated"]} for info in infos]

    with pytest.raises(ValueError, match=r"terminal_observation.* at step 5"):
        build(Rainbow, Forgetful([lambda: Task(spaces.Discrete(2), spaces.Discrete(2))])).learn(8)
