"""Compiled runs equal eager ones, for every agent. On a GPU the same tests also cover CUDA graphs."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_qext import C51, PCL, CLearning, DoubleDQN, EagerFallbackWarning, NoisyDQN, QTOpt, Rainbow

needs_gpu = pytest.mark.skipif(not th.cuda.is_available(), reason="there is no GPU")
FAST_PATHS = [
    pytest.param("cpu", True, id="cpu"),
    pytest.param("cuda", True, marks=[needs_gpu, pytest.mark.gpu], id="cuda"),
    pytest.param("cuda", "cuda_graph", marks=[needs_gpu, pytest.mark.gpu], id="cuda_graph"),
]
VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (12, 12, 1), np.uint8)
GOALS = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], VECTOR))


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.observation_space.seed(0)
        self.bonus = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ending = self.np_random.random(2)
        return self.observation_space.sample(), reward + self.bonus, ending < 0.05, ending > 0.95, {}


class MaskedNoise(Noise):
    def action_masks(self):
        return np.arange(3) != self.np_random.integers(3)


def env_of(observations=VECTOR, actions=None, kind=Noise):
    return DummyVecEnv([lambda: kind(observations, actions or spaces.Discrete(3))] * 2)


def make(cls=DoubleDQN, policy="MlpPolicy", env=None, **kwargs):
    kwargs["policy_kwargs"] = {"net_arch": [16]} | kwargs.get("policy_kwargs", {})
    settings = {"learning_starts": 60, "batch_size": 8, "buffer_size": 100, "train_freq": 2, "seed": 0}
    return cls(policy, env or env_of(), **settings | kwargs)


def assert_same_weights(one, other):
    th.testing.assert_close(one.policy.state_dict(), other.policy.state_dict(), rtol=1e-3, atol=2e-5)


AGENTS = {
    "DoubleDQN": lambda **kw: make(env=VecNormalize(env_of()), target_update_interval=20, **kw),
    "NoisyDQN": lambda **kw: make(NoisyDQN, "CnnPolicy", VecFrameStack(env_of(IMAGE), 2), **kw),
    "C51": lambda **kw: make(C51, env=env_of(kind=MaskedNoise), target_mode="munchausen", **kw),
    "Rainbow": lambda **kw: make(Rainbow, buffer_size=2000, **kw),
    "QTOpt": lambda **kw: make(QTOpt, env=env_of(actions=VECTOR), target_mode="clipped", target_lag=10, **kw),
    "PCL": lambda **kw: make(PCL, env=env_of(actions=VECTOR), n_steps=4, correction_ramp_steps=200, **kw),
    "CLearning": lambda **kw: make(CLearning, "MultiInputPolicy", env_of(GOALS, VECTOR), **kw),
}


def goal_replay(**kwargs):
    return make(policy="MultiInputPolicy", env=env_of(GOALS), replay_buffer_kwargs={"goal_tolerance": 0.05}, **kwargs)


def optimised_by(optimizer_class, **optimizer_kwargs):
    return lambda **kw: make(
        policy_kwargs={"optimizer_class": optimizer_class, "optimizer_kwargs": optimizer_kwargs}, **kw
    )


def images(**settings):
    return lambda **kw: make(policy="CnnPolicy", env=env_of(IMAGE), **settings, **kw)


SWITCHES = {
    "quantile": lambda **kw: make(policy_kwargs={"head": "quantile", "n_quantiles": 5}, **kw),
    "implicit": lambda **kw: make(Rainbow, policy_kwargs={"head": "implicit"}, target_mode="munchausen", **kw),
    "scaled inputs": lambda **kw: make(policy_kwargs={"normalize_observations": True}, **kw),
    "regression": lambda **kw: make(gamma=0, loss="cross_entropy", **kw),
    "one-hot": lambda **kw: make(env=env_of(spaces.MultiDiscrete([3, 4], start=[-1, 2])), **kw),
    "compressed": images(optimize_memory_usage=True, prioritized_replay=True),
    "impala": images(
        learning_rate=1e-5,
        policy_kwargs={
            "features_extractor_class": "sb3_qext.ImpalaEncoder",
            "features_extractor_kwargs": {"spectral_norm": True, "pool_to": 2},
            "random_shift": 2,
        },
    ),
    "goals": lambda **kw: goal_replay(replay_buffer_class="sb3_qext.GoalRelabelingBuffer", n_steps=2, **kw),
    "foreign buffer": lambda **kw: make(replay_buffer_class="stable_baselines3.common.buffers.ReplayBuffer", **kw),
    "AdamW": optimised_by(th.optim.AdamW, weight_decay=0.1, amsgrad=True),
    "RMSprop": optimised_by(th.optim.RMSprop, centered=True, momentum=0.5, eps=1e-3),
    "RMSpropTFLike": optimised_by(RMSpropTFLike, centered=True),
    "SGD": optimised_by(th.optim.SGD, momentum=0.9, nesterov=True),
}


def assert_equals_eager(build, device, compile_update):
    fast = build(device=device, compile_update=compile_update).learn(108)
    eager = build(device=device, compile_update=False).learn(108)
    assert fast.is_compiled
    assert not eager.is_compiled
    assert_same_weights(fast, eager)
    assert fast.logger.name_to_value == pytest.approx(eager.logger.name_to_value, rel=1e-3, abs=1e-5)
    if getattr(fast, "prioritized_replay", False):
        leaves = [model.replay_buffer.priorities.leaves for model in (fast, eager)]
        th.testing.assert_close(*leaves, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("device", "compile_update"), FAST_PATHS)
@pytest.mark.parametrize(
    "name", [name if name in ("Rainbow", "QTOpt") else pytest.param(name, marks=pytest.mark.slow) for name in AGENTS]
)
def test_a_compiled_run_equals_an_eager_one(name, device, compile_update):
    assert_equals_eager(AGENTS[name], device, compile_update)


@pytest.mark.parametrize("name", AGENTS | SWITCHES)
def test_every_agent_and_switch_traces_to_the_eager_result(name, traced_only):
    assert_equals_eager((AGENTS | SWITCHES)[name], "cpu", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["implicit", "goals", "scaled inputs"])
def test_the_switches_with_the_most_unusual_graphs_compile_to_the_eager_result(name):
    assert_equals_eager(SWITCHES[name], "cpu", True)


@pytest.mark.slow
def test_a_compiled_run_equals_an_eager_one_at_the_shipped_widths():
    def wide(**kwargs):
        # Adam would blow the rounding of a tiny gradient up to a whole step.
        network = {"net_arch": [256, 256], "optimizer_class": th.optim.SGD}
        return make(Rainbow, batch_size=128, gradient_steps=8, learning_rate=0.01, policy_kwargs=network, **kwargs)

    assert_equals_eager(wide, "cpu", True)


@pytest.mark.parametrize(("device", "compile_update"), FAST_PATHS)
def test_replays_differ_and_follow_the_learning_rate_and_new_steps(device, compile_update):
    model = AGENTS["Rainbow"](device=device, compile_update=compile_update).learn(80)
    model.lr_schedule = lambda _: 0.0
    before, seen = copy.deepcopy(model.q_net.state_dict()), []
    for _ in range(5):
        model.train(1)
        seen.append(model._execution.update.histograms["q"].clone())
    assert len(th.cat(seen).unique()) > 8 * 4  # the same step twice differs too, by its noise
    assert all(th.equal(before[name], weight) for name, weight in model.q_net.named_parameters())

    model.lr_schedule = lambda _: 0.01
    model.env.set_attr("bonus", 100)
    model.learn(100, reset_num_timesteps=False)
    assert model.is_compiled
    assert not any(th.equal(before[name], weight) for name, weight in model.q_net.named_parameters())
    assert model._execution.update.histograms["target"].max() > 100


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_models_and_buffers_move_between_devices(name, source, target, tmp_path):
    model = AGENTS[name](device=source).learn(108)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    moved = type(model).load(tmp_path / "model", model.env, device=target)
    moved.load_replay_buffer(tmp_path / "buffer")
    th.testing.assert_close(moved.policy.state_dict(), model.policy.state_dict(), check_device=False)
    assert moved.learn(20, reset_num_timesteps=False)._n_updates > model._n_updates


@pytest.mark.parametrize("name", [*AGENTS, "implicit", "impala", "compressed", "goals", "foreign buffer"])
def test_the_update_neither_reads_a_value_nor_mixes_devices(name):
    # The meta device has no values, so it fails on what would stall or break a GPU.
    model = (AGENTS | SWITCHES)[name](device="meta", compile_update=False)
    model.replay_buffer = (AGENTS | SWITCHES)[name](device="cpu").learn(60).replay_buffer
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())  # moving to meta has replaced them
    update = model._current_update(8)
    update.source.refresh(0.9, 0.5)
    update.source.write_priorities = update.source.write_priorities if update.source.in_update else lambda *_: None
    for _ in range(2):
        model._execution.run_update()
    assert all(values.is_meta for values in update.histograms.values())


def freeze(model):
    next(model.q_net.parameters()).requires_grad_(False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "gamma", 0.5),
        lambda model: setattr(model, "gamma", 0.0),
        lambda model: setattr(model, "n_steps", 3),
        lambda model: setattr(model, "batch_size", 4),
        lambda model: setattr(model, "target_mode", "online"),
        lambda model: setattr(model, "max_grad_norm", 1e-7),
        lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=1.0),
        lambda model: model.set_parameters(copy.deepcopy(model.get_parameters())),
        lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() / 2),
        freeze,
    ],
)
def test_a_change_between_updates_takes_effect(change, traced_only):
    fast, eager = (make(compile_update=value, target_update_interval=4).learn(80) for value in (True, False))
    for model in (fast, eager):
        change(model)
        model.learn(20, reset_num_timesteps=False)
    assert fast.is_compiled
    assert_same_weights(fast, eager)


def test_a_setting_that_never_rests_ends_compilation(traced_only):
    def shrink(local_variables, _):
        local_variables["self"].max_grad_norm *= 0.99
        return True

    with pytest.warns(EagerFallbackWarning, match="keeps changing"):
        assert not make(compile_update=True).learn(140, shrink).is_compiled


def test_an_unknown_optimiser_runs_eagerly():
    with pytest.warns(EagerFallbackWarning, match="Adagrad"):
        model = optimised_by(th.optim.Adagrad)(compile_update=True).learn(80)
    assert_same_weights(model, optimised_by(th.optim.Adagrad)(compile_update=False).learn(80))


@pytest.mark.parametrize(("planned_steps", "compiles"), [(2_000, False), (100_000, True)])
def test_auto_decides_from_the_planned_work(planned_steps, compiles, traced_only):
    model = make().learn(planned_steps, lambda local_variables, _: local_variables["self"].num_timesteps < 80)
    assert (model._execution.mode == "compiled") == compiles


def test_a_compiled_update_masks_a_divergence(traced_only):
    model = make(compile_update=True, prioritized_replay=True).learn(80)
    weights, leaves = copy.deepcopy(model.q_net.state_dict()), model.replay_buffer.priorities.leaves.clone()
    next(model.q_net_target.parameters()).fill_(th.inf)
    with pytest.raises(ValueError, match=f"update {model._n_updates + 1} "):
        model.train(3)
    th.testing.assert_close(model.q_net.state_dict(), weights, rtol=0, atol=0)
    assert th.equal(model.replay_buffer.priorities.leaves, leaves)


def test_compiled_predictions_equal_eager_ones_and_follow_the_weights(traced_only):
    model = make(compile_update=True, policy_kwargs={"activation_fn": th.nn.Tanh})
    observations = np.random.default_rng(0).normal(0, 5, (150, 3)).astype(np.float32)
    for _ in range(2):
        assert [model.predict(row, deterministic=True)[0] for row in observations] == list(
            model.q_values(observations).argmax(1)
        )
        assert model._execution._predictor.actor.runner.is_compiled
        model.policy.load_from_vector(-model.policy.parameters_to_vector())
