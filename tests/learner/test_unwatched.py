"""The loop that runs where no code of the user's looks on must do all that SB3's own loop does."""

import functools
import importlib.util

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import ConvertCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_qext import DQN, DoubleDQN, QTOpt, as_vec_env
from sb3_qext.core.infos import ArrayInfos
from sb3_qext.vec_env import EnvAdapter

SMALL = {"seed": 0, "compile_update": False, "learning_starts": 40, "batch_size": 8, "buffer_size": 1_600}


class Judged(gym.Wrapper):
    def step(self, action):
        *step, info = self.env.step(action)
        return *step, info | {"is_success": bool(action)}


def cart_poles(mode="vector_entry_point", n_envs=40, **options):
    """Episodes end in both ways, and at the first time limit many end at once."""
    return gym.make_vec("CartPole-v1", n_envs, vectorization_mode=mode, max_episode_steps=12, **options)


def pool():
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=8, num_threads=1, max_episode_steps=12, seed=0)


ENVS = {
    "native": cart_poles,
    "own statistics": lambda: RecordEpisodeStatistics(cart_poles()),
    "sync": lambda: cart_poles("sync", 8, wrappers=[Judged]),
    "tuples": lambda: gym.make_vec("Blackjack-v1", 8),
    "single": lambda: Judged(gym.make("CartPole-v1", max_episode_steps=12)),
    **({"pool": pool} if importlib.util.find_spec("envpool") else {}),
}


def watcher(*_):
    return True


class Logs(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append((step, {key: each for key, each in key_values.items() if "time/" not in key}))
        self.rows[-1][1]["episodes"] = key_values["time/episodes"]


def outcome(model):
    """All that a run leaves behind, but for times."""
    store = model.replay_buffer.store
    slots = th.arange(len(store))
    stored = [store.read(slots), store.read(slots, successor=True), {"left": store.remaining(slots)}]
    stored += [{name: column.tensor for name, column in store.fields.items()}, model.policy.state_dict()]
    episodes = [(each["r"], each["l"]) for each in model.ep_info_buffer]
    tensors = [{key: each.tolist() for key, each in part.items()} for part in stored]
    return tensors, episodes, list(model.ep_success_buffer), model._episode_num, model.num_timesteps


@pytest.fixture
def kinds_of_infos(monkeypatch):
    seen, read_step = set(), EnvAdapter.read_step
    monkeypatch.setattr(EnvAdapter, "read_step", lambda *given: seen.add(type(given[-1])) or read_step(*given))
    return seen


@pytest.mark.parametrize("name", ENVS)
def test_arrays_give_the_steps_weights_and_logs_that_dicts_do_even_in_turns(name, kinds_of_infos):
    def run(*callbacks):
        model, logs = DoubleDQN("auto", ENVS[name](), train_freq=8, **SMALL), Logs()
        model.set_logger(Logger(None, [logs]))
        for callback in callbacks:
            model.learn(max(24 * model.n_envs, 48), callback, log_interval=3, reset_num_timesteps=False)
        return outcome(model), logs.rows

    unwatched = run(None, None, None)
    assert kinds_of_infos == {ArrayInfos}
    assert len(unwatched[1]) > 2
    kinds_of_infos.clear()
    assert run(watcher, watcher, watcher) == unwatched
    assert kinds_of_infos == {list}
    assert run(None, watcher, None) == unwatched


def test_logs_that_go_nowhere_change_nothing():
    quiet, watched = (DQN("auto", cart_poles(), **SMALL).learn(2_000, callback) for callback in (None, watcher))
    assert outcome(quiet) == outcome(watched)
    assert dict(quiet.logger.name_to_value).keys() == dict(watched.logger.name_to_value).keys()


def test_action_noise_is_reset_with_each_episode_as_in_sb3s_loop():
    def run(callback):
        envs = gym.make_vec("Pendulum-v1", 3, max_episode_steps=4)
        noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
        return outcome(QTOpt("auto", envs, action_noise=noise, **SMALL).learn(39, callback))

    assert run(None) == run(watcher)


def test_sb3s_own_callbacks_find_their_variables_and_stop_the_run(kinds_of_infos):
    def run(*others):
        return outcome(DQN("auto", cart_poles(), **SMALL).learn(10_000, [StopTrainingOnMaxEpisodes(2), *others]))

    unwatched = run()
    assert kinds_of_infos == {ArrayInfos}
    assert unwatched[-1] < 2_000
    assert unwatched == run(ConvertCallback(watcher))


def test_a_users_callback_sees_the_names_and_infos_that_sb3_gives():
    def seen(agent):
        steps = []

        def note(variables, _):
            steps.append((sorted(variables), [sorted(info) for info in variables["infos"]]))
            return True

        agent("MlpPolicy", as_vec_env(gym.make_vec("CartPole-v1", 3, max_episode_steps=4)), seed=0).learn(36, note)
        return steps

    assert seen(DQN) == seen(sb3.DQN)


@pytest.mark.parametrize("method", ["_store_transition", "dump_logs"])
def test_a_method_that_is_replaced_on_the_model_runs_as_in_sb3s_loop(method, kinds_of_infos):
    model, calls = DQN("auto", cart_poles(), **SMALL), []
    setattr(
        model, method, functools.partial(lambda own, *given: calls.append(1) or own(*given), getattr(model, method))
    )
    model.learn(800)
    assert len(calls) == {"_store_transition": 20, "dump_logs": model._episode_num // 4}[method]
    assert kinds_of_infos == {list}


def test_another_buffer_gets_dicts_and_the_time_limits_of_the_steps_that_were_waiting():
    def run(first_callback):
        model = DQN("auto", cart_poles(), **SMALL).learn(800, first_callback)
        model.replay_buffer = buffer = ReplayBuffer(1_600, model.observation_space, model.action_space, n_envs=40)
        model.learn(800, reset_num_timesteps=False)
        return buffer.timeouts.tolist(), buffer.next_observations.tolist()

    assert run(None) == run(watcher)
    assert np.any(run(None)[0])


@pytest.mark.parametrize("part", ["observation", "reward"])
def test_a_nan_from_a_vector_env_is_refused_by_env_and_step(part):
    class Spoils(gym.vector.VectorWrapper):
        def step(self, actions):
            step = self.env.step(actions)
            step[part == "reward"][7] = np.nan
            return step

    model = DQN("auto", Spoils(cart_poles()), **SMALL)
    with pytest.raises(ValueError, match=f"Env 7 gave a non-finite {part} at step 40"):
        model.learn(80)
    assert not model.replay_buffer.size()
