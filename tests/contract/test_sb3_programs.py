"""What programs do with SB3's agents, beyond training and predicting."""

import copy
import gc
import math
import pickle
import re
import weakref
import zipfile

import numpy as np
import pytest
import torch as th
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.textbook import textbook
from sb3_qext import DQN, DoubleDQN, NoisyDQN, QTOpt, Rainbow
from sb3_qext.learner.metrics import Metrics
from tests.contract.tasks import (
    EachStep,
    MaskedTask,
    build,
    episodes,
    every_agent,
    every_family,
    every_q_learner,
    task,
    vec_task,
    weights,
)

READS = {
    "index": lambda logs: logs["train/loss"],
    "get": lambda logs: logs.get("train/loss", 0),
    "copy": lambda logs: dict(logs).get("train/loss", 0),
    "in": lambda logs: logs["train/loss"] if "train/loss" in logs else 0,
    "pickle": lambda logs: pickle.loads(pickle.dumps(logs))["train/loss"],
}


@every_family
@pytest.mark.parametrize("how", READS)
def test_a_callback_reads_the_loss_of_the_last_updates_even_from_a_logger_that_it_has_kept(agent, how):
    logger, model, alone = configure(None, []), build(agent), build(agent)
    model.set_logger(logger)
    history = EachStep(lambda _: READS[how](logger.name_to_value))
    model.learn(20, history, log_interval=None)
    first = alone.learn(12).logger.name_to_value["train/loss"]
    assert [history.results[step] for step in (12, 13, 16)] == [0, first, first]
    assert history.results[17] not in (0, first)


@every_q_learner
def test_a_callback_reads_the_exploration_rate_and_the_counts(agent):
    model = build(agent, exploration_initial_eps=1, exploration_final_eps=0, exploration_fraction=1)
    history = EachStep(lambda model: dict(model.logger.name_to_value))
    logs = model.learn(20, history, log_interval=None) and history.results[17]
    assert (logs["rollout/exploration_rate"], logs["train/n_updates"]) == (pytest.approx(0.2), 2)


def test_no_value_reaches_the_host_while_nobody_reads_the_logs(monkeypatch):
    reads = []
    monkeypatch.setattr(Metrics, "publish", lambda *_: reads.append(1))
    build(Rainbow).learn(40, EachStep(lambda model: model.logger.record("own", 1)), log_interval=None)
    assert not reads


@every_family
@pytest.mark.parametrize("compile_update", [False, True])
@pytest.mark.usefixtures("traced_only")
def test_a_callback_reads_the_last_gradients(agent, compile_update):
    def gradients(flag):
        history = EachStep(lambda model: copy.deepcopy(model.policy.optimizer.param_groups[0]["params"][0].grad))
        build(agent, compile_update=flag).learn(28, history)
        return history.results

    found = gradients(compile_update)
    assert not th.equal(found[21], found[25])
    th.testing.assert_close(found[25], gradients(False)[25], rtol=1e-3, atol=1e-4)


@every_agent
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_on_as_the_original_does(agent, clone):
    model = build(agent, VecNormalize(vec_task(agent, n_envs=2)), verbose=1).learn(24)
    twin = clone(model)
    for each in (model, twin):
        each.learn(24, reset_num_timesteps=False)
    assert th.equal(weights(twin), weights(model))
    assert twin.get_vec_normalize_env() is twin.env is not model.env


def test_a_copy_of_a_compiled_model_trains_on_as_the_original_does(traced_only):
    model = build(Rainbow, compile_update=True).learn(28)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        assert each.learn(40, reset_num_timesteps=False).is_compiled
    th.testing.assert_close(weights(twin), weights(model), rtol=1e-3, atol=2e-5)


@every_family
@pytest.mark.parametrize(("compile_update", "callback"), [(True, None), (False, lambda *_: True), (False, EachStep)])
@pytest.mark.usefixtures("traced_only")
def test_a_dropped_model_frees_its_memory_at_once(agent, compile_update, callback):
    model = build(agent, compile_update=compile_update).learn(20, [EachStep()] if callback is EachStep else callback)
    remains = [weakref.ref(each) for each in (model, model.policy, model.replay_buffer, model.replay_buffer.store)]
    gc.disable()
    try:
        del model
        assert [each() for each in remains] == [None] * 4
    finally:
        gc.enable()


def test_tau_of_zero_and_fractions_of_steps_mean_what_they_do_in_sb3():
    model = build(
        DoubleDQN, **textbook("DoubleDQN", tau=0, learning_starts=25 / 3, train_freq=1, target_update_interval=12)
    )
    target = copy.deepcopy(model.q_net_target.state_dict())
    assert model.learn(100 / 3).num_timesteps == 34
    th.testing.assert_close(model.q_net_target.state_dict(), target, rtol=0, atol=0)
    assert model.learn(math.inf, EachStep(stop_at=12), log_interval=None).num_timesteps == 12


@every_family
def test_a_hand_written_loop_over_sb3s_methods_equals_learn(agent):
    model, whole = (build(agent, VecNormalize(vec_task(agent))) for _ in range(2))
    _, callback = model._setup_learn(20)
    callback.on_training_start({}, {})
    while model.num_timesteps < 20:
        every_four = TrainFreq(4, TrainFrequencyUnit.STEP)
        model.collect_rollouts(model.env, callback, every_four, model.replay_buffer, learning_starts=8)
        if model.num_timesteps > 8:
            model.train(gradient_steps=1, batch_size=4)
    assert th.equal(weights(model), weights(whole.learn(20)))


def test_own_attributes_and_added_optimiser_groups_are_saved(tmp_path):
    model = build(DoubleDQN).learn(12)
    first, *rest = model.policy.optimizer.param_groups[0]["params"]
    model.policy.optimizer = th.optim.Adam([{"params": rest}, {"params": [first], "weight_decay": 0.5}])
    model.n_updates, model.note = "mine", {"a": (1, 2)}
    model.learn(12).save(tmp_path / "model")
    loaded = DoubleDQN.load(tmp_path / "model", device="cpu")
    assert (loaded.n_updates, loaded._n_updates, loaded.note) == ("mine", 2, {"a": [1, 2]})
    th.testing.assert_close(loaded.policy.optimizer.state_dict(), model.policy.optimizer.state_dict())


@every_q_learner
def test_a_saved_model_holds_no_training_observation_but_the_last(agent, tmp_path):
    env = task(agent)
    model = build(agent, env).learn(22)
    model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        content = b"".join(map(archive.read, archive.namelist())) + pickle.dumps(json_to_data(archive.read("data")))
    assert env.steps[-1][3].tobytes() in content
    assert not [step for step in env.steps if step[0].tobytes() in content]
    assert (
        "train/held_out_max_q" in agent.load(tmp_path / "model", env, gradient_steps=50).learn(12).logger.name_to_value
    )


@every_family
def test_a_policy_whose_saving_fails_leaves_the_old_file(agent, tmp_path):
    model = build(agent)
    model.policy.save(tmp_path / "policy")
    before = (tmp_path / "policy").read_bytes()
    model.policy.options["cannot_be_pickled"] = lambda: None
    with pytest.raises((pickle.PicklingError, AttributeError)):
        model.policy.save(tmp_path / "policy")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"policy": before}


@pytest.mark.parametrize("agent", [NoisyDQN, Rainbow])
def test_a_final_epsilon_alone_makes_a_noisy_agents_epsilon_fall_from_one(agent, tmp_path):
    build(agent).save(tmp_path / "model")
    options = {"exploration_final_eps": 0.1, "exploration_fraction": 0.5}
    for model in (build(agent, **options), agent.load(tmp_path / "model", task(agent), **options)):
        history = EachStep(lambda model: model.exploration_rate)
        model.learn(20, history)
        assert [history.results[step] for step in (1, 6, 20)] == pytest.approx([1, 0.55, 0.1])


def test_a_masked_model_refuses_every_evaluation_without_masks_and_takes_those_that_it_names(tmp_path):
    env, held_out = task(Rainbow, cls=MaskedTask), vec_task(Rainbow, cls=MaskedTask)
    model = build(Rainbow, env)
    for callback in (EvalCallback(held_out), [EveryNTimesteps(5, EvalCallback(held_out))]):
        with pytest.raises(ValueError, match="MaskableEvalCallback"):
            model.learn(20, callback)
    assert not env.steps
    model.learn(12, MaskableEvalCallback(held_out, n_eval_episodes=1, eval_freq=6, verbose=0)).save(tmp_path / "model")
    model.load_dataset([each | {"infos": {"action_mask": np.ones((6, 3))}} for each in episodes(task(Rainbow), 1)])
    with pytest.raises(ValueError, match="MaskableEvalCallback"):
        model.learn_offline(1, EvalCallback(held_out))
    for each in (model, model.policy, Rainbow.load(tmp_path / "model")):
        with pytest.raises(ValueError, match=r"sb3_contrib\.common\.maskable\.evaluation"):
            evaluate_policy(each, held_out)
        assert evaluate_with_masks(each, held_out, n_eval_episodes=1)[0] > 0


@pytest.mark.parametrize("agent", [DQN, QTOpt])
def test_weights_and_biases_records_the_loss_and_the_gradients(agent, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    from wandb.integration.sb3 import WandbCallback

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    env = task(DoubleDQN if agent is DQN else agent)
    with wandb.init(mode="offline", sync_tensorboard=True, settings=wandb.Settings(x_disable_stats=True)):
        model = agent("MlpPolicy", env, learning_starts=8, tensorboard_log=str(tmp_path / "board"), device="cpu")
        model.learn(60, WandbCallback(gradient_save_freq=2, model_save_path=str(tmp_path / "models")))
        model.logger.close()
    wandb.teardown()
    (record,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"train/loss" in record
    assert re.search(rb"gradients/\w*q_net\.", record)
