"""Rows that time everything but ``learn()``: predicting, saving, loading, sampling, and whole commands."""

import functools
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.tasks import fill, make_env
from benchmarks.training import ATARI, DEFAULTS, DQN, OURS, PONG, build
from benchmarks.turns import Contender, Round, Row
from sb3_qext.core.files import atomic_writer

_AGENTS = {"ours": OURS, "SB3": DQN["SB3"]}


def repeated(make_call: Callable[[], Callable[[], object]], n_calls: int, n_warm: int = 1) -> Contender:
    """Rounds of ``n_calls`` of the function that ``make_call`` sets up."""

    def contender() -> Round:
        call = make_call()

        def one_round(count: int = n_calls) -> float:
            for _ in range(count):
                call()
            return count

        one_round(n_warm)
        return one_round

    return contender


def _eager(agent: str, settings: dict[str, Any]) -> dict[str, Any]:
    return settings | ({"compile_update": False} if agent == OURS else {})


def _predict(agent: str, env_name: str, settings: dict[str, Any], n_envs: int) -> Callable[[], object]:
    model = build(agent, env_name, settings, n_envs)
    observations = model.env.reset()
    return functools.partial(model.predict, observations[0] if n_envs == 1 else observations, deterministic=True)


def _file_operation(agent: str, env_name: str, settings: dict[str, Any], operation: str) -> Callable[[], object]:
    model, folder = build(agent, env_name, _eager(agent, settings)), tempfile.TemporaryDirectory()
    if "buffer" in operation:
        fill(model.replay_buffer, model.env, settings["buffer_size"], 500)
    getattr(model, operation.replace("load", "save"))(f"{folder.name}/file")
    return lambda: getattr(model, operation)(f"{folder.name}/file")


def _durable_save(env_name: str, settings: dict[str, Any]) -> Callable[[], object]:
    """SB3's ``save``, with our guarantee that a crash leaves a whole file."""
    model, folder = build(DQN["SB3"], env_name, settings), tempfile.TemporaryDirectory()

    def save() -> None:
        with atomic_writer(f"{folder.name}/file.zip") as file:
            model.save(file)

    return save


def call_rows() -> list[Row]:
    """``predict``, ``save`` and ``load``."""
    rows = []
    for name, env_name, settings, n_envs, n_calls in [
        ("predict, one vector", "CartPole-v1", DEFAULTS, 1, 10_000),
        ("predict, 64 vectors", "CartPole-v1", DEFAULTS, 64, 5_000),
        ("predict, one Atari stack", PONG, ATARI, 1, 1_000),
    ]:
        entrants = {
            "ours": (OURS, settings),
            "SB3": (DQN["SB3"], settings),
            "ours, eager": (OURS, _eager(OURS, settings)),
        }
        calls = {k: functools.partial(_predict, agent, env_name, s, n_envs) for k, (agent, s) in entrants.items()}
        rows.append(Row(name, {label: repeated(call, n_calls, 200) for label, call in calls.items()}, "calls/s"))
    for name, env_name, settings, operation, n_calls in [
        ("save, 64x64", "CartPole-v1", DEFAULTS, "save", 50),
        ("load, 64x64", "CartPole-v1", DEFAULTS, "load", 50),
        ("save, Nature CNN", PONG, ATARI, "save", 8),
        ("load, Nature CNN", PONG, ATARI, "load", 8),
        ("save buffer, 10k Atari steps", PONG, ATARI, "save_replay_buffer", 1),
        ("load buffer, 10k Atari steps", PONG, ATARI, "load_replay_buffer", 1),
    ]:
        calls = {
            k: functools.partial(_file_operation, agent, env_name, settings, operation) for k, agent in _AGENTS.items()
        }
        if operation == "save":
            calls["SB3, synced to disk"] = functools.partial(_durable_save, env_name, settings)
        rows.append(Row(name, {label: repeated(call, n_calls) for label, call in calls.items()}, "calls/s"))
    return rows


def _sample_goals(buffer_class: str, n_steps: int) -> Callable[[], object]:
    env = make_env("FetchReach-v4")
    spaces = env.observation_space, env.action_space
    buffer = pkgutil.resolve_name(buffer_class)(n_steps, *spaces, env=env, device="cpu")
    fill(buffer, env, n_steps, 500)
    return functools.partial(buffer.sample, 256)


def goal_rows() -> list[Row]:
    """Hindsight batches of 256, with rewards from the env."""
    ours, her = "sb3_qext.GoalRelabelingBuffer", "stable_baselines3.HerReplayBuffer"
    entrants = {"ours": (ours, 10**6), "HerReplayBuffer": (her, 10**6), "ours, 10k stored": (ours, 10**4)}
    contenders = {label: repeated(functools.partial(_sample_goals, *each), 300) for label, each in entrants.items()}
    return [Row("sample goals, FetchReach, 1M stored", contenders, "calls/s")]


def command(*arguments: str, cache: str = "warm") -> Contender:
    """
    A whole Python process, from its start to its exit.

    :param cache: ``"cold"`` gives every run an empty compiler cache, ``"warm"`` runs once beforehand to fill it,
        and ``"unused"`` does neither
    """

    def run() -> float:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | ({"XDG_CACHE_HOME": folder} if cache == "cold" else {})
            subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, check=True, capture_output=True)
        return 1

    return repeated(lambda: run, 1, n_warm=cache == "warm")


def _script(agent: str, n_steps: int, extra: str = "") -> tuple[str, str]:
    module, name = agent.rsplit(".", 1)
    return "-c", f"from {module} import {name}; {name}('MlpPolicy', 'CartPole-v1'{extra}).learn({n_steps})"


def _zoo(algo: str, env_name: str, cache: str) -> Contender:
    return command("-m", "rl_zoo3.train", "--algo", algo, "--env", env_name, "--seed", "0", cache=cache)


def start_rows() -> list[Row]:
    """Short programs, whose time is mostly start-up."""
    short = {label: command(*_script(agent, 2_000), cache="unused") for label, agent in _AGENTS.items()}
    compiled = _script(OURS, 200, ", compile_update=True")
    start = {
        "ours": command(*compiled),
        "cold cache": command(*compiled, cache="cold"),
        "eager": command(*_script(OURS, 200), cache="unused"),
    }
    first_run = {"ours": _zoo("noisy_dqn", "CartPole-v1", "cold"), "SB3": _zoo("dqn", "CartPole-v1", "unused")}
    return [
        Row("A program of 2,000 steps", short, "s"),
        Row("A program of 200 steps, compiled, cached", start, "s"),
        Row("The Zoo's noisy_dqn against its dqn, CartPole, cold", first_run, "s"),
    ]


def zoo_rows() -> list[Row]:
    """The Zoo's command with the same entry for both, evaluations included."""
    contenders = {
        "ours": _zoo("fast_dqn", "CartPole-v1", "cold"),
        "ours, cached": _zoo("fast_dqn", "CartPole-v1", "warm"),
        "SB3": _zoo("dqn", "CartPole-v1", "unused"),
    }
    return [Row("The Zoo's DQN entry, CartPole, cold", contenders, "s")]
