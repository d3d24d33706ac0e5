import importlib.util
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn

import sb3_qext
from sb3_qext.envs.atari import AtariVecEnv
from sb3_qext.vec_env import as_vec_env
from sb3_qext.zoo import config
from sb3_qext.zoo.agents import AGENTS
from sb3_qext.zoo.yaml_file import as_yaml, read_yaml

ENTRY = "default:\n  n_timesteps: 1e5\n  policy: MlpPolicy\n  prioritized_replay: True\n"


def settings(tmp_path, content, algo="rainbow"):
    path = tmp_path / "config.yml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return config.as_objects(config.check_entry(algo, config.read_entry(str(path), "CartPole-v1", False)))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *[("1e-3", 0.001), ("1E-3", 0.001), ("2.5e-4", 0.00025), ("-.5", -0.5), ("1.0", 1.0), ("!!float 1e4", 1e4)],
        *[("1e5", 100_000), ("1.5e6", 1_500_000), ("100_000", 100_000), ("010", 10)],
        *[("True", True), ("true", True), ("None", None), ("null", None), ("'1e3'", "1e3")],
    ],
)
def test_values_are_read_as_meant(tmp_path, text, meant):
    (tmp_path / "value.yml").write_text(f"key: {text}")
    value = read_yaml(tmp_path / "value.yml")["key"]
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_give_the_same_settings(tmp_path, encoding):
    found = settings(tmp_path, ENTRY.replace("\n", "\r\n").encode(encoding))
    assert found == {"n_timesteps": 100_000, "policy": "MlpPolicy", "prioritized_replay": True}


def test_quoted_numbers_are_numbers_except_for_the_env(tmp_path):
    found = settings(tmp_path, "default: {gamma: '0.5', policy_kwargs: {net_arch: ['8']}, env_kwargs: {level: '1'}}")
    assert found == {"gamma": 0.5, "policy_kwargs": {"net_arch": [8]}, "env_kwargs": {"level": "1"}}


@pytest.mark.parametrize("policy", ["mlppolicy", "MlpPolicy."])
def test_a_bad_policy_is_named(zoo, policy):
    with pytest.raises(ValueError, match="policy"):
        zoo(f"train --algo c51 {zoo.small_config(policy=policy)}")


def test_an_entry_needs_only_a_step_count(zoo):
    Path("steps.yml").write_text("default: {n_timesteps: 4}")
    zoo("train --algo c_learning --env ZooLine-v0 -conf steps.yml")
    model = zoo.model("c_learning", "ZooLine-v0")
    assert model.policy_class is model.policy_aliases["MultiInputPolicy"]


@pytest.mark.parametrize(
    ("param", "message"), [("buffer_size:100.000", "is ambiguous"), ("gamma:0,99", "decimal point")]
)
def test_train_checks_the_numbers_of_its_params(zoo, param, message):
    with pytest.raises(ValueError, match=message):
        zoo(f"train --algo c51 {zoo.small_config()} -params {param}")


def test_written_yaml_reads_as_it_was_meant(tmp_path):
    content = {"texts": ["1e3", "None", "0,5", "true", "", "a: b"], "numbers": [1e-5, 0.125, 100_000], "none": None}
    (tmp_path / "written.yml").write_text(as_yaml(content | {"class": nn.Tanh}))
    assert read_yaml(tmp_path / "written.yml") == content | {"class": "torch.nn.modules.activation.Tanh"}


def test_an_entry_may_override_what_it_merges(tmp_path):
    text = "base: &base\n  gamma: 0.5\n  tau: 0.1\ndefault:\n  <<: *base\n  gamma: 0.9\n"
    assert settings(tmp_path, text) == {"gamma": 0.9, "tau": 0.1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  policy: CnnPolicy", "'policy' is given twice, first on line 3"),
        ("  learning_rte: 1", "Did you mean 'learning_rate'"),
        ("  n_env: 2", "Did you mean 'n_envs'"),
        ("  n_envs: 2.5", "n_envs must be a whole number"),
        ("  learning_rate: 0,001", "learning_rate must be"),
        ("  seed: 1", "Pass --seed"),
        ("  policy_kwargs: dict(net_arch=[64)", "Cannot evaluate policy_kwargs"),
        ("  policy_kwargs: [64]", "policy_kwargs must be a dict"),
        ("gamma: 0.5", "'gamma' is outside every entry"),
        ("\tgamma: 0.5", "line 5"),
        ("  gamma:\xa00.5\n  tau: 1", "no-break space"),
    ],
)
def test_a_mistake_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        settings(tmp_path, f"{ENTRY}{line}\n")


def test_strings_know_the_zoos_names_and_ours(tmp_path):
    found = settings(
        tmp_path,
        ENTRY + '  policy_kwargs: "dict(activation_fn=nn.Tanh, features_extractor_class=SmallEncoder)"\n'
        "  replay_buffer_class: sb3_qext.StepBuffer\n  learning_rate: lin_1e-3\n",
    )
    assert found["policy_kwargs"] == {"activation_fn": nn.Tanh, "features_extractor_class": sb3_qext.SmallEncoder}
    assert found["replay_buffer_class"] is sb3_qext.StepBuffer
    assert found["learning_rate"](0.5) == 0.0005


def test_a_python_file_is_a_config_too(zoo):
    Path("mine.py").write_text(
        "hyperparams = {'default': dict(policy='MlpPolicy', learning_rate=lambda left: left / 100)}"
    )
    zoo("train --algo c51 -conf mine.py -n 4")
    assert zoo.model("c51", "CartPole-v1").lr_schedule(0.5) == 0.005


def test_an_unknown_recipe_lists_the_known_ones(zoo):
    with pytest.raises(ValueError, match="btr, data_efficient_rainbow, drq"):
        zoo("train --algo rainbow -conf btrr")


ZOOS_DQN = ["CartPole-v1", "MountainCar-v0", "LunarLander-v3", "Acrobot-v1", "atari"]
SHIPPED = [(algo, name) for algo in AGENTS for name in read_yaml(config.HYPERPARAMS / f"{algo}.yml")]


@pytest.mark.parametrize(("algo", "name"), SHIPPED + [("fast_dqn", name) for name in ZOOS_DQN])
def test_every_shipped_entrys_model_plays_the_plain_env_as_it_did_in_evaluation(zoo, monkeypatch, algo, name):
    anything = "ZooLine-v0" if algo in ("qtopt", "pcl", "c_learning") else "FrozenLake-v1"
    env = {"atari": "PongNoFrameskip-v4", "default": anything}.get(name, name)
    needs = {"Pong": "ale_py", "Fetch": "gymnasium_robotics", "PointMaze": "gymnasium_robotics"}
    for start, package in (needs | {"Reacher": "mujoco", "Lunar": "Box2D", "parking": "highway_env"}).items():
        if env.startswith(start) and not importlib.util.find_spec(package):
            pytest.skip(f"{env} needs {package}")
    # A barely trained model gets the lowest score whatever it sees, so what it sees and does is compared too.
    played, predict = [], AGENTS[algo].predict

    def note(model, observation, *args, **kwargs):
        played.append((observation, predict(model, observation, *args, **kwargs)))
        return played[-1][1]

    limit = {"max_num_frames_per_episode": 80} if name == "atari" else {"max_episode_steps": 10}
    short = "n_envs:1 buffer_size:100 learning_starts:4 batch_size:8 train_freq:8 gradient_steps:1 compile_update:False"
    evaluation = "--eval-freq 16 --eval-episodes 1 --eval-env-kwargs {}:{}".format(*next(iter(limit.items())))
    monkeypatch.setattr("sb3_qext.learner.learner.Learner.predict", note)
    zoo(f"train --algo {algo} --env {env} -n 16 --seed 0 --device cpu {evaluation} -params {short}")
    in_evaluation, played = played, []

    model = AGENTS[algo].load(zoo.folder(algo, env) / "best_model.zip", device="cpu")
    score, _ = evaluate_policy(model, plain_env(algo, env, limit), 1)
    assert (model._n_updates, model.normalization) == (1, None)
    assert score == pytest.approx(np.load(zoo.folder(algo, env) / "evaluations.npz")["results"].item())
    assert played
    np.testing.assert_equal(played, in_evaluation)


def plain_env(algo, env, limit):
    if not env.startswith("Pong"):
        return as_vec_env(make_vec_env(lambda: gym.make(env, **limit), seed=0))
    if algo == "fast_dqn":
        games = make_atari_env(env, seed=0, env_kwargs=limit, wrapper_kwargs={"terminal_on_life_loss": False})
        return as_vec_env(VecFrameStack(games, 4))
    return AtariVecEnv(env, seed=0, terminal_on_life_loss=False, press_fire=False, **limit)


@pytest.mark.parametrize(
    ("algo", "recipe"), [("rainbow", "data_efficient_rainbow"), ("double_dqn", "drq"), ("rainbow", "btr")]
)
def test_every_recipe_trains(zoo, algo, recipe):
    if "ALE/Pong-v5" not in gym.registry:
        pytest.skip("needs ale_py")
    short = "n_envs:1 buffer_size:100 learning_starts:4 batch_size:2"
    zoo(f"train --algo {algo} --env ALE/Pong-v5 -conf {recipe} -n 6 --eval-freq -1 --device cpu -params {short}")
    assert zoo.model(algo, "ALE/Pong-v5")._n_updates == 2
