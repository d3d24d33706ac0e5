import pathlib
import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import Dataset, DoubleDQN, record_dataset
from sb3_qext.datasets.files import is_file_name
from tests.contract.tasks import build, every_family, task
from tests.datasets.logs import arrays, assert_same_steps, frame, without
from tests.replay.steps import QUICK


def write_hdf5(path, table):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(table | {"metadata/algorithm": "SAC", "infos/qpos": np.ones((13, 2))})


WRITERS = {
    "log.npz": lambda path: np.savez(path, **arrays(), spare=np.array([{}])),
    "log.hdf5": lambda path: write_hdf5(path, arrays()),
    "LOG.H5": lambda path: write_hdf5(path, arrays()),
    "log.csv": lambda path: frame().to_csv(path),
    "excel.csv": lambda path: path.write_text(
        frame().to_csv(index=False).upper().replace(",", ", ") + ",,,\n\n", "utf-8-sig", newline="\r\n"
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_a_file_reads_like_its_arrays(name, kind, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_same_steps(Dataset(kind(tmp_path / name)), Dataset(arrays()))


@pytest.mark.parametrize(
    "text",
    [
        frame().to_csv(sep=";", decimal=","),
        f"Monday's log\n{frame().to_csv()}",
        frame().to_csv(index=False).replace(".", ","),
    ],
    ids=["semicolons", "a title", "bare decimal commas"],
)
def test_a_csv_file_in_another_dialect_is_refused_with_the_way_to_open_it(text, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=r"log\.csv.*pandas\.read_csv"):
        Dataset(tmp_path / "log.csv")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_nothing_is_ever_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.savez(tmp_path / "objects.npz", **arrays() | {"rewards": np.array([trap] * 13)})
    for name in ("log.pkl", "renamed.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    for name, message in {"objects.npz": "'rewards'.*pickle", "log.pkl": "pickle", "renamed.npz": "no .npz"}.items():
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            Dataset(tmp_path / name)
    assert not trap.path.exists()


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
def test_a_missing_or_cut_file_is_named(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=name):
        Dataset(tmp_path / name)
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=f"{name}.*cut short"):
        Dataset(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_or_its_id_brings_its_spaces(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("Blackjack-v1"))
    for seed in range(3):
        env.reset(seed=seed)
        while not env.step(1)[2]:
            pass
    logged = env.create_dataset("blackjack/hit-v0")
    assert_same_steps(Dataset("blackjack/hit-v0"), Dataset(logged))
    model = DoubleDQN("auto", logged, **QUICK).learn_offline(1)
    assert model.replay_buffer.n_logged == logged.total_steps
    assert model.predict(env.reset()[0])[0] in (0, 1)
    model.set_env(gym.make("Blackjack-v1"))


@every_family
@pytest.mark.parametrize("kind", ["vector", "dict"])
def test_a_model_built_from_a_file_is_the_one_built_from_the_env(agent, kind, tmp_path):
    dataset = record_dataset(None, task(agent, kind), 20, tmp_path / "log.npz", seed=0)
    with_env, without_env = build(agent, kind), build(agent, Dataset(tmp_path / "log.npz"))
    with_env.load_dataset(dataset)
    first, second = (each.learn_offline(2).get_parameters()["policy"] for each in (with_env, without_env))
    assert all(first[name].equal(second[name]) for name in first)
    assert with_env._transposed == without_env._transposed
    with pytest.raises(ValueError, match=r"built from a dataset.*set_env"):
        without_env.learn(4)


def test_a_model_with_inferred_spaces_is_evaluated_and_goes_on_in_the_real_env(tmp_path):
    record_dataset(None, "CartPole-v1", 40, tmp_path / "log.npz", seed=0)
    table = without(np.load(tmp_path / "log.npz"), "observation_space", "action_space")
    evaluation = EvalCallback(make_vec_env("CartPole-v1"), n_eval_episodes=1, eval_freq=2)
    model = DoubleDQN("MlpPolicy", table, **QUICK).learn_offline(2, evaluation)
    assert evaluation.last_mean_reward > 0
    model.save(tmp_path / "model")
    model.set_env(gym.make("CartPole-v1"))
    assert model.learn(8).replay_buffer.size() == 48
    assert DoubleDQN.load(tmp_path / "model", gym.make("CartPole-v1")).learn(8).num_timesteps == 8
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env(gym.make("MountainCar-v0"))


def test_loading_shows_its_progress_and_a_normaliser_learns_each_episodes_own_returns(capsys):
    env, expected = VecNormalize(make_vec_env("CartPole-v1"), gamma=0.9), RunningMeanStd()
    dataset = record_dataset(None, "CartPole-v1", 90, seed=0)
    DoubleDQN("MlpPolicy", env, **QUICK).load_dataset(dataset, progress_bar=True)
    assert "90/90" in capsys.readouterr().err
    expected.update(np.concatenate([np.cumsum(0.9 ** np.arange(length)) for length in dataset.steps.lengths]))
    assert vars(env.ret_rms) == pytest.approx(vars(expected))


@pytest.mark.parametrize(
    ("name", "advice"), [("log.parquet", r"pandas\.read_parquet\(path\)"), ("runs/log.pkl", "pickle is never opened")]
)
def test_a_path_to_another_kind_of_file_is_not_taken_for_an_env(name, advice):
    with pytest.raises(ValueError, match=f"{name}.*{advice}"):
        DoubleDQN("MlpPolicy", name)


@pytest.mark.parametrize("name", ["CartPole-v1", "CartPole", "gymnasium.envs:CartPole", "Maze.small-v0"])
def test_the_id_of_an_env_is_not_taken_for_a_file(name):
    assert not is_file_name(name)
