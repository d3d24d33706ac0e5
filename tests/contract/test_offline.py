import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import CLearning, DoubleDQN, QTOpt
from tests.contract.tasks import (
    OFFSET,
    EachStep,
    build,
    episodes,
    every_agent,
    every_family,
    task,
    vec_task,
    weights,
)


class Recorder(KVWriter):
    def __init__(self):
        self.rows = {}

    def write(self, key_values, key_excluded, step=0):
        self.rows[step] = self.rows.get(step, {}) | key_values


def filled(agent, env="vector", kind="vector", **options):
    model = build(agent, env, **options)
    model.load_dataset(episodes(task(agent, kind), 4))
    return model


@every_agent
def test_offline_learning_logs_evaluates_and_checkpoints_without_stepping_its_env(agent, tmp_path, capsys):
    env, recorder = task(agent), Recorder()
    model = filled(agent, env)
    model.set_logger(Logger(None, [recorder]))
    evaluation = EvalCallback(vec_task(agent), n_eval_episodes=1, eval_freq=6, warn=False, log_path=tmp_path)
    before = weights(model)
    model.learn_offline(12, [evaluation, CheckpointCallback(5, tmp_path, "at")], log_interval=4, progress_bar=True)

    assert (model._n_updates, model.num_timesteps, env.steps) == (12, 0, [])
    assert not th.equal(weights(model), before)
    assert evaluation.evaluations_timesteps == [6, 12]
    assert sorted(file.name for file in tmp_path.glob("*.zip")) == ["at_10_steps.zip", "at_5_steps.zip"]
    assert [step for step, row in recorder.rows.items() if "train/loss" in row] == [4, 6, 8, 12]  # evaluations dump too
    assert "12/12" in capsys.readouterr().out


@every_agent
@pytest.mark.parametrize("kind", ["vector", "dict"])
def test_online_training_follows_offline_training_with_its_own_schedules(agent, kind):
    options = {} if agent is CLearning else {"exploration_initial_eps": 0.5, "exploration_fraction": 0.1}
    model = filled(agent, vec_task(agent, kind, 2), kind, learning_starts=0, **options).learn_offline(2)
    history = EachStep(lambda model: model.exploration_rate)
    model.learn(16, history, reset_num_timesteps=False)
    assert (model._n_updates, model.num_timesteps, model.replay_buffer.size()) == (4, 16, 18)
    assert history.results[2] == (pytest.approx(1, abs=0.01) if agent is CLearning else 0.5)


@every_agent
def test_a_checkpoint_continues_offline_to_the_same_weights(agent, tmp_path):
    checkpoint = CheckpointCallback(5, tmp_path, "at", save_replay_buffer=True)
    whole = filled(agent, learning_rate=lambda remaining: 1e-2 * remaining).learn_offline(9, checkpoint)
    loaded = agent.load(tmp_path / "at_5_steps", device="cpu")
    loaded.load_replay_buffer(tmp_path / "at_replay_buffer_5_steps")
    assert th.equal(weights(loaded.learn_offline(4, reset_num_timesteps=False)), weights(whole))
    assert loaded.num_timesteps == 0


def test_a_callback_stops_offline_learning_and_the_target_follows_in_env_steps():
    model = filled(DoubleDQN, target_update_interval=12, train_freq=4)
    history = EachStep(lambda model: model.q_net_target.output_layers()[0].bias.sum().item(), stop_at=7)
    model.learn_offline(100, history)
    assert history.ended
    assert (np.flatnonzero(np.diff(list(history.results.values()))) + 2).tolist() == [3, 6]


@every_family
def test_a_normaliser_learns_from_the_dataset(agent):
    env = VecNormalize(vec_task(agent))
    filled(agent, env).learn_offline(2)
    np.testing.assert_allclose(env.obs_rms.mean, OFFSET, atol=1)


def test_logged_actions_are_in_the_envs_units():
    model = build(QTOpt, "discrete", gamma=0, loss="mse", learning_rate=0.03)
    step = {"observations": [2, 3], "terminations": [True]}
    model.load_dataset([step | {"actions": [[2, 1]], "rewards": [1]}, step | {"actions": [[-2, 4]], "rewards": [-1]}])
    model.learn_offline(80)
    np.testing.assert_allclose(model.q_values([2, 2], [[2, 1], [-2, 4]]), [1, -1], atol=0.1)


@every_family
def test_a_refused_dataset_leaves_the_buffer_as_it_was(agent):
    model, logged = filled(agent), episodes(task(agent), 4)
    for field, wrong in {"rewards": [1, 1, np.nan, 1, 1], "observations": logged[0]["observations"][:-1]}.items():
        with pytest.raises(ValueError, match=f"Episode 2 .*{field}"):
            model.load_dataset([*logged[:2], logged[2] | {field: wrong}])
    assert model.replay_buffer.size() == 20


@every_family
def test_offline_learning_needs_data(agent):
    with pytest.raises(ValueError, match="load_dataset"):
        build(agent).learn_offline(1)
