"""What a user of SB3 expects of any agent."""

import copy
import inspect
import itertools
import json
import pydoc
import re

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    EvalCallback,
    LogEveryNTimesteps,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from sb3_qext import C51, PCL, CLearning, DoubleDQN, NoisyDQN, QTOpt, Rainbow
from tests.contract.tasks import (
    DISCRETE,
    EachStep,
    build,
    every_agent,
    every_family,
    every_q_learner,
    monitored,
    samples,
    stack,
    task,
    values,
    vec_task,
    weights,
)


class Regularised(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        self.linear, self.norm, self.dropout = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5)

    def forward(self, observations):
        return self.dropout(self.norm(self.linear(observations)))


@every_agent
def test_the_constructor_starts_with_sb3s_arguments_in_sb3s_order(agent):
    theirs = list(inspect.signature(SAC if agent is CLearning else DQN).parameters)
    theirs = [name for name in theirs if "sde" not in name and name not in ("ent_coef", "target_entropy")]
    parameters = inspect.signature(agent).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == theirs


@every_agent
def test_help_shows_every_argument_with_the_default_that_is_used(agent):
    text = pydoc.render_doc(agent, renderer=pydoc.plaintext)
    assert "arxiv.org" in text
    for name, each in inspect.signature(agent).parameters.items():
        default = "" if each.default is each.empty else f" = {each.default!r}"
        assert re.search(rf"\b{name}: .*{re.escape(default)}", text), name
    model = agent(
        "MultiInputPolicy", task(agent, "discrete" if agent is CLearning else spaces.Dict(x=spaces.Discrete(2)))
    )
    for name, parameter in inspect.signature(agent).parameters.items():
        if isinstance(parameter.default, int | float) and name not in ("train_freq", "stats_window_size"):
            assert name.startswith("_") or getattr(model, name) == parameter.default


def test_a_users_policy_kwargs_merge_over_a_presets():
    policy = Rainbow("MlpPolicy", "CartPole-v1", buffer_size=10, policy_kwargs={"dueling": False}).policy
    assert (policy.dueling, policy.noisy, policy.head) == (False, "factorised", "categorical")
    assert Rainbow.default_policy_kwargs["dueling"]


@every_agent
def test_the_callers_dicts_stay_as_they_were(agent):
    given = {
        "policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-5}, "features_extractor_kwargs": {}},
        "replay_buffer_kwargs": {"handle_timeout_termination": True},
    }
    before = copy.deepcopy(given)
    agent("MultiInputPolicy", task(agent, "dict"), buffer_size=20, learning_starts=0, batch_size=4, **given).learn(4)
    assert given == before


@every_agent
def test_batch_norm_and_dropout_are_active_only_in_updates(agent):
    model = build(agent, learning_starts=0, gradient_steps=0, policy_kwargs={"features_extractor_class": Regularised})
    trained = [model.policy.actor, model.policy.critic] if agent is CLearning else [model.q_net]
    norms = [layer for network in trained for layer in network.modules() if isinstance(layer, nn.BatchNorm1d)]
    batch = stack(samples(model.observation_space, 4))
    model.learn(12)
    np.testing.assert_array_equal(values(model, batch), values(model, batch))
    assert [int(norm.num_batches_tracked) for norm in norms] == [0] * len(norms)

    model.train(3)
    model.policy.set_training_mode(True)
    np.testing.assert_array_equal(values(model, batch), values(model, batch))
    model.learn(12)
    assert [int(norm.num_batches_tracked) for norm in norms] == [3] * len(norms)
    target = model.policy.critic_target if agent is CLearning else model.q_net_target
    assert all(layer.running_mean.any() for layer in target.modules() if isinstance(layer, nn.BatchNorm1d))


@every_family
def test_dropout_draws_from_the_models_own_generators(agent):
    def run(callback):
        return weights(build(agent, policy_kwargs={"features_extractor_class": Regularised}).learn(24, callback))

    assert th.equal(run(None), run(EachStep(lambda model: th.rand(1))))


@every_q_learner
def test_sb3s_nature_cnn_is_accepted(agent):
    kwargs = {"features_extractor_class": NatureCNN, "features_extractor_kwargs": {"features_dim": 8}}
    model = build(agent, "image", policy_kwargs=kwargs).learn(12)
    assert isinstance(model.q_net.features_extractor, NatureCNN)
    assert model._n_updates == 1


@every_family
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad", "RAdam"])
def test_classes_may_be_dotted_paths_and_any_optimiser_trains_and_resumes(agent, name, tmp_path):
    kwargs = {
        "optimizer_class": f"torch.optim.{name}",
        "optimizer_kwargs": {"weight_decay": 0.01},
        "activation_fn": "torch.nn.Tanh",
        "features_extractor_class": "stable_baselines3.common.torch_layers.FlattenExtractor",
    }
    policy = f"{agent.policy_aliases['MlpPolicy'].__module__}.MlpPolicy"
    options = {"replay_buffer_class": f"sb3_qext.{agent.default_buffer_class.__name__}", "policy_kwargs": kwargs}
    model = build(agent, policy=policy, **options).learn(12)
    model.save(tmp_path / "model")
    loaded = agent.load(tmp_path / "model", task(agent), device="cpu").learn(12)
    assert type(loaded.policy.optimizer) is getattr(th.optim, name)
    assert loaded.policy.optimizer.param_groups[0]["weight_decay"] == 0.01
    assert any(isinstance(layer, nn.Tanh) for layer in loaded.policy.modules())
    assert not th.equal(weights(loaded), weights(model))


def absolute_error(prediction, target):
    return (prediction - target).abs()


@pytest.mark.parametrize("agent", [DoubleDQN, QTOpt, PCL])
def test_a_loss_may_be_a_function_or_its_dotted_path(agent):
    losses = (absolute_error, "tests.contract.test_interface.absolute_error", "mse")
    function, path, other = (weights(build(agent, loss=loss).learn(20)) for loss in losses)
    assert th.equal(function, path)
    assert not th.equal(function, other)
    with pytest.raises(ValueError, match="one value a sample"):
        build(agent, loss="torch.nn.functional.mse_loss").learn(12)


@every_agent
def test_sb3s_callbacks_and_progress_bar_work(agent, tmp_path, capsys):
    class ReadsLocals(BaseCallback):
        def _on_step(self):
            assert {"actions", "buffer_actions", "new_obs", "rewards", "dones", "infos"} <= self.locals.keys()
            return True

    held_out = VecNormalize(vec_task(agent), training=False)
    callbacks = [
        EvalCallback(held_out, n_eval_episodes=1, eval_freq=10, best_model_save_path=tmp_path, verbose=0),
        CheckpointCallback(15, tmp_path, "at", save_replay_buffer=True, save_vecnormalize=True),
        LogEveryNTimesteps(7),
        StopTrainingOnMaxEpisodes(4),
        ReadsLocals(),
    ]
    model = build(agent, VecNormalize(vec_task(agent))).learn(100, callbacks, progress_bar=True)
    assert model.num_timesteps == 20
    assert "20/100" in capsys.readouterr().out
    assert np.isfinite(callbacks[0].last_mean_reward)
    env = VecNormalize.load(tmp_path / "at_vecnormalize_15_steps.pkl", vec_task(agent))
    loaded = agent.load(tmp_path / "at_15_steps", env, device="cpu")
    loaded.load_replay_buffer(tmp_path / "at_replay_buffer_15_steps")
    assert loaded.learn(4, reset_num_timesteps=False).num_timesteps == 19
    assert agent.load(tmp_path / "best_model").num_timesteps in (10, 20)


@every_agent
def test_the_logs_hold_sb3s_keys_and_the_diagnostics(agent, tmp_path):
    model = build(agent, monitored(agent), learning_rate=lambda remaining: 0.01 * remaining)
    model.set_logger(configure(str(tmp_path), ["csv", "json", "log"]))
    model.learn(40, log_interval=2)
    last = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    keys = ["train/loss", "rollout/ep_rew_mean", "time/fps"]
    if agent is CLearning:
        keys += ["train/actor_loss", "train/clipped_share"]
    else:
        keys += ["rollout/exploration_rate", "train/q_mean", "train/target_mean", "train/td_error"]
        keys += ["train/held_out_max_q"]
    keys += {NoisyDQN: ["train/sigma_0"], C51: ["train/clipped_share"], PCL: ["train/path_error"]}.get(agent, [])
    assert np.isfinite([last[key] for key in keys]).all()
    assert (last["train/n_updates"], last["time/total_timesteps"]) == (7, 40)
    assert last["train/learning_rate"] == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("agent", "kind", "images"),
    [(Rainbow, "image", ["inputs/image"]), (PCL, "dict", ["inputs/camera"]), (CLearning, "vector", [])],
)
def test_tensorboard_gets_scalars_histograms_and_an_input_image(agent, kind, images, tmp_path):
    model = build(agent, kind, tensorboard_log=str(tmp_path)).learn(20)
    model.logger.close()
    tags = EventAccumulator(str(tmp_path / f"{agent.__name__}_1")).Reload().Tags()
    assert "train/loss" in tags["scalars"]
    names = ["logit"] if agent is CLearning else ["q", "target", "td_error"]
    assert sorted(tags["histograms"]) == [f"histograms/{name}" for name in names]
    assert tags["images"] == images


@every_agent
def test_a_subclass_adds_a_term_that_trains_and_is_logged_apart(agent):
    class Penalised(agent):
        def extra_losses(self, batch):
            return {"penalty": 1e3 * sum(p.square().sum() for p in self.policy.parameters() if p.requires_grad)}

    plain, penalised = build(agent), build(agent)
    penalised.__class__ = Penalised
    logs = [model.learn(12).logger.name_to_value for model in (plain, penalised)]
    assert logs[1]["train/penalty"] > 0
    assert logs[1]["train/loss"] == logs[0]["train/loss"]
    assert weights(penalised).norm() < weights(plain).norm()


@every_family
@pytest.mark.parametrize(
    ("train_freq", "gradient_steps", "n_updates"),
    [((1, "episode"), 1, 3), ([2, "step"], 2, 12), (4, -1, 12), (4, 0, 0), (1e1, 1.0, 2)],
)
def test_train_freq_and_gradient_steps_count_as_in_sb3(agent, train_freq, gradient_steps, n_updates):
    assert build(agent, train_freq=train_freq, gradient_steps=gradient_steps).learn(20)._n_updates == n_updates


@pytest.mark.parametrize("agent", [QTOpt, PCL, CLearning])
@pytest.mark.parametrize(
    ("n_envs", "kind", "size"),
    [(1, OrnsteinUhlenbeckActionNoise, 2), (3, OrnsteinUhlenbeckActionNoise, 2), (3, NormalActionNoise, 1)],
)
def test_action_noise_is_added_and_the_result_stays_in_the_box(agent, n_envs, kind, size):
    env = vec_task(agent, n_envs=n_envs)
    build(agent, env, action_noise=kind(np.zeros(size), np.full(size, 1e6))).learn(12)
    actions = np.array([step[1] for steps in env.get_attr("steps") for step in steps])
    assert (set(actions[:, 0]), set(actions[:, 1])) == ({-2, 2}, {1, 4})


def trains(model):
    before = weights(model)
    after = weights(model.learn(12))
    return bool(after.isfinite().all()) and not th.equal(before, after)


@pytest.mark.parametrize("target_mode", ["online", "target", "double", "munchausen"])
@pytest.mark.parametrize(
    ("head", "loss"),
    [("scalar", "mse"), ("scalar", "cross_entropy"), ("categorical", None), ("quantile", None), ("implicit", None)],
)
def test_every_combination_of_discrete_switches_trains(target_mode, head, loss):
    switches = itertools.product([None, "independent", "factorised"], [False, True], [(1, False), (3, True)])
    for agent, (noisy, dueling, (n_steps, prioritized)) in zip(itertools.cycle(DISCRETE), switches):
        options = {"target_mode": target_mode, "loss": loss, "n_steps": n_steps, "prioritized_replay": prioritized}
        options["policy_kwargs"] = {"head": head, "noisy": noisy, "dueling": dueling}
        if (target_mode, loss) == ("munchausen", "cross_entropy"):
            with pytest.raises(ValueError, match="munchausen"):
                build(agent, **options)
        else:
            assert trains(build(agent, task(agent, "float64"), **options)), options


@pytest.mark.parametrize("agent", [QTOpt, PCL])
@pytest.mark.parametrize("target_mode", ["online", "target", "double", "clipped"])
def test_every_combination_of_box_switches_trains(agent, target_mode):
    switches = itertools.product(["huber", "cross_entropy"], [(1, 0.0), (1, 0.9), (3, 0.9)], [False, True])
    for loss, (n_steps, gamma), on in switches:
        options = {"target_mode": target_mode, "loss": loss, "n_steps": n_steps, "gamma": gamma}
        options |= {"prioritized_replay": on, "policy_kwargs": {"target_cem_iterations": 1 + on}}
        options |= {"detach_advantages": loss == "cross_entropy"} if agent is PCL else {}
        assert trains(build(agent, "float64", **options)), options


@pytest.mark.parametrize("agent", [Rainbow, PCL])
def test_compressed_and_shifted_images_train(agent):
    assert trains(build(agent, "image", optimize_memory_usage=True, policy_kwargs={"random_shift": 2}))


@pytest.mark.parametrize("agent", [DoubleDQN, NoisyDQN, C51, QTOpt])
def test_sb3s_own_buffer_trains(agent):
    assert trains(build(agent, VecNormalize(vec_task(agent)), replay_buffer_class=ReplayBuffer))
