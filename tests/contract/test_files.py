import base64
import errno
import io
import itertools
import json
import os
import pickle
import pickletools
import threading
import tracemalloc
import types
import zipfile

import numpy as np
import psutil
import pytest
import torch as th
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import PCL, CLearning, DoubleDQN, QTOpt, Rainbow
from sb3_qext.core import files
from tests.contract.tasks import (
    AGENTS,
    build,
    every_agent,
    every_family,
    samples,
    stack,
    task,
    values,
    vec_task,
    weights,
)


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        parts = {part: archive.read(part) for part in archive.namelist()}
    parts[name] = json.dumps(change(json.loads(parts[name])))
    with zipfile.ZipFile(path, "w") as archive:
        for part, content in parts.items():
            archive.writestr(part, content)


@every_agent
@pytest.mark.parametrize("kind", ["vector", "dict"])
def test_a_saved_model_and_a_saved_policy_act_as_the_original(agent, kind, tmp_path):
    model = build(agent, kind).learn(16)
    batch = stack(samples(task(agent, kind).observation_space, 8))
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = agent.load(tmp_path / "model", device="cpu")
    policy = type(model.policy).load(tmp_path / "policy", device="cpu")

    np.testing.assert_array_equal(values(loaded, batch), values(model, batch))
    for copy in (loaded, policy):
        np.testing.assert_array_equal(*(each.predict(batch, deterministic=True)[0] for each in (copy, model)))
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    th.testing.assert_close(*(each.policy.optimizer.state_dict()["state"] for each in (loaded, model)), rtol=0, atol=0)


@every_agent
def test_a_saved_buffer_gives_the_same_batches(agent, tmp_path):
    model, other = build(agent, buffer_size=12).learn(20), build(agent, seed=1).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer")
    assert (other.replay_buffer.pos, other.replay_buffer.size()) == (8, 12)
    th.testing.assert_close(other.replay_buffer.sample(32), model.replay_buffer.sample(32))
    other.train(1)
    assert other._execution.update.source.buffer is other.replay_buffer


@every_family
def test_open_files_serve_as_paths(agent):
    model, content, buffer = build(agent).learn(12), io.BytesIO(), io.BytesIO()
    model.save(content)
    model.save_replay_buffer(buffer)
    buffer.seek(0)
    loaded = agent.load(content, device="cpu")
    loaded.load_replay_buffer(buffer)
    assert th.equal(weights(loaded), weights(model))
    assert loaded.replay_buffer.size() == 12


def test_a_folder_of_the_same_name_and_a_link_do_not_disturb_saving(tmp_path):
    model = build(DoubleDQN)
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent.zip").symlink_to(tmp_path / "elsewhere" / "real.zip")
    model.save(tmp_path / "agent")
    assert (tmp_path / "agent.zip").is_symlink()
    assert th.equal(weights(DoubleDQN.load(tmp_path / "agent", device="cpu")), weights(model))


@every_family
def test_set_parameters_takes_a_file_and_training_goes_on_from_it(agent, tmp_path):
    source, model = build(agent, seed=1).learn(20), build(agent).learn(12)
    source.save(tmp_path / "model")
    model.set_parameters(tmp_path / "model", device="cpu")
    assert th.equal(weights(model), weights(source))
    model.train(1)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {4}


@every_agent
def test_loading_with_no_env_allocates_no_buffer(agent, tmp_path):
    build(agent, "image").learn(8).save(tmp_path / "model")
    tracemalloc.start()
    try:
        loaded = agent.load(tmp_path / "model", buffer_size=10**9)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert loaded.replay_buffer.nbytes == 0
    assert peak < 50e6
    with pytest.raises(ValueError, match="needs an env"):
        loaded.learn(1)
    loaded.set_env(task(agent, "image"))
    with pytest.raises(ValueError, match="Lower buffer_size"):
        loaded.learn(1)


def test_a_model_with_sb3s_hindsight_buffer_loads_with_no_env(tmp_path):
    build(QTOpt, task(CLearning, "float64"), replay_buffer_class=HerReplayBuffer).save(tmp_path / "model")
    loaded = QTOpt.load(tmp_path / "model")
    assert loaded.replay_buffer is None
    loaded.set_env(task(CLearning, "float64"))
    assert isinstance(loaded.replay_buffer, HerReplayBuffer)


def test_an_env_among_the_buffers_arguments_is_not_saved(tmp_path):
    env = task(CLearning, "float64")
    env.cannot_be_pickled = threading.Lock()
    model = build(CLearning, "float64", replay_buffer_kwargs={"env": env, "relabel_next": 0.25})
    model.save(tmp_path / "model")
    assert model.replay_buffer_kwargs["env"] is env
    assert CLearning.load(tmp_path / "model").replay_buffer_kwargs == {"relabel_next": 0.25}


@every_family
def test_load_changes_arguments_and_checks_them(agent, tmp_path):
    path = tmp_path / "model"
    build(agent).learn(12).save(path)
    same = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": (8,)}}
    env = vec_task(agent, n_envs=2)
    loaded = agent.load(path, env, learning_rate=0.5, gamma=0.5, stats_window_size=2, **same).learn(20)
    assert loaded.policy.optimizer.param_groups[0]["lr"] == 0.5
    assert (loaded.replay_buffer.gamma, loaded.ep_info_buffer.maxlen) == (0.5, 2)
    for changes, message in [
        ({"learning_rte": 0.1}, "Did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"policy": "CnnPolicy"}, "cannot change"),
        ({"policy_kwargs": {"net_arch": [9]}}, "cannot change"),
        ({"policy_kwargs": {"net_arc": [8]}}, "Did you mean 'net_arch'"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.load(path, **changes)


@every_family
def test_a_model_loads_with_the_stand_ins_of_the_zoos_enjoy(agent, tmp_path):
    model = build(agent, learning_rate=lambda remaining: 1e-3 * remaining).learn(16)
    model.save(tmp_path / "model")
    stand_ins = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    assert th.equal(weights(agent.load(tmp_path / "model", custom_objects=stand_ins, device="cpu")), weights(model))


@every_agent
def test_a_model_holds_no_code_and_of_our_names_only_its_policy_and_buffer_classes(agent, tmp_path):
    model = build(agent, VecNormalize(vec_task(agent))).learn(16)
    model.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        header = json.loads(archive.read("sb3_qext.json"))
        data = json.loads(archive.read("data"))
    assert (header["algorithm"], header["format_version"]) == (agent.__name__, files.FORMAT_VERSION)
    assert not [name for name in data if name.startswith("_")]
    ours = set()
    for name, value in data.items():
        if isinstance(value, dict) and ":serialized:" in value:
            words = [word for _, word, _ in pickletools.genops(base64.b64decode(value[":serialized:"]))]
            modules = {word.split(".")[0] for word in words if isinstance(word, str)}
            assert not modules & {"cloudpickle", "tests", "torch"}, name
            ours |= {name} if "sb3_qext" in modules else set()
    assert ours == {"policy_class", "replay_buffer_class"}


@every_agent
def test_another_algorithms_model_is_refused_by_name(agent, tmp_path):
    other = AGENTS[AGENTS.index(agent) - 1]
    build(other).save(tmp_path / "model")
    with pytest.raises(ValueError, match=rf"model\.zip: it holds a {other.__name__}, not a {agent.__name__}"):
        agent.load(tmp_path / "model")


def test_a_stock_sb3_model_is_refused_by_name(tmp_path):
    DQN("MlpPolicy", "CartPole-v1", buffer_size=10).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"model\.zip: sb3-qext did not save it"):
        DoubleDQN.load(tmp_path / "model")


@every_family
def test_a_file_cut_short_or_of_another_kind_is_refused_by_name(agent, tmp_path):
    model, broken = build(agent).learn(12), tmp_path / "broken.bin"
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    archive, buffer = (tmp_path / "model.zip").read_bytes(), (tmp_path / "buffer.pkl").read_bytes()
    foreign = [b"", b"learning_rate: 1e-3\n", b"checkpoint\nof step 5\n", pickle.dumps([1])]
    flipped = archive[:1000] + bytes([archive[1000] ^ 1]) + archive[1001:]
    for content in (*foreign, buffer, flipped, archive[: len(archive) // 2], archive[:-1]):
        broken.write_bytes(content)
        with pytest.raises(ValueError, match=r"Cannot load .*broken\.bin: (it|sb3-qext did not)"):
            agent.load(broken)
    kept = model.replay_buffer
    for content in (*foreign, archive, *(buffer[:end] for end in range(1, len(buffer), len(buffer) // 20))):
        broken.write_bytes(content)
        with pytest.raises(ValueError, match=r"Cannot load .*broken\.bin: it"):
            model.load_replay_buffer(broken)
    assert model.replay_buffer is kept
    with pytest.raises(FileNotFoundError, match="missing"):
        agent.load(tmp_path / "missing")


def test_damage_to_a_models_zip_directory_is_harmless_or_refused_by_name(tmp_path):
    model, path = build(DoubleDQN), tmp_path / "model.zip"
    model.save(path)
    whole = path.read_bytes()
    start = whole.index(b"PK\x01\x02")
    for at, bit in itertools.product([*range(start, start + 50), *range(len(whole) - 22, len(whole))], [1, 8, 128]):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        try:
            assert th.equal(weights(DoubleDQN.load(path, device="cpu")), weights(model))
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {path}")


@every_family
def test_a_buffer_of_other_spaces_or_envs_is_refused_by_name(agent, tmp_path):
    other_actions = task(agent)
    other_actions.action_space = (
        task(QTOpt).action_space if agent is Rainbow else type(other_actions.action_space)(0, 1)
    )
    for name, saver in {
        "observation_space": build(agent, "discrete"),
        "action_space": build(QTOpt if agent is Rainbow else agent, other_actions),
        "n_envs": build(agent, vec_task(agent, n_envs=2)),
    }.items():
        saver.learn(4).save_replay_buffer(tmp_path / "buffer")
        with pytest.raises(ValueError, match=rf"buffer\.pkl: its {name} is"):
            build(agent).load_replay_buffer(tmp_path / "buffer")


class OwnBuffer(ReplayBuffer):
    pass


def test_a_buffer_that_cannot_serve_the_agent_is_refused_by_name(tmp_path):
    build(QTOpt).learn(4).save_replay_buffer(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"plain\.pkl: it holds a StepBuffer, not a GoalRelabelingBuffer"):
        build(CLearning).load_replay_buffer(tmp_path / "plain")
    build(DoubleDQN, replay_buffer_class=OwnBuffer).save_replay_buffer(tmp_path / "own")
    with pytest.raises(ValueError, match=r"own\.pkl: .*OwnBuffer"):
        build(Rainbow).load_replay_buffer(tmp_path / "own")


def test_a_buffer_from_a_larger_machine_is_refused(tmp_path, monkeypatch):
    model = build(PCL, buffer_size=100_000).learn(4)
    model.save_replay_buffer(tmp_path / "buffer")
    assert (tmp_path / "buffer.pkl").stat().st_size < 30_000  # only the filled part
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1_000))
    with pytest.raises(ValueError, match=r"buffer\.pkl: buffer_size=100,000 needs"):
        model.load_replay_buffer(tmp_path / "buffer")


@every_family
def test_files_of_a_newer_format_are_refused_by_name(agent, tmp_path, monkeypatch):
    model = build(agent).learn(4)
    model.save(tmp_path / "model")
    rewrite(tmp_path / "model.zip", "sb3_qext.json", lambda header: header | {"format_version": 7})
    with pytest.raises(ValueError, match=r"model\.zip: it has format version 7.*Upgrade"):
        agent.load(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    monkeypatch.setattr(files, "FORMAT_VERSION", 1)
    with pytest.raises(ValueError, match=r"buffer\.pkl: it has format version 2.*Upgrade"):
        model.load_replay_buffer(tmp_path / "buffer")


@every_family
@pytest.mark.parametrize("noticed_on", ["write", "fsync"])
def test_a_full_disk_leaves_the_old_files_whole_and_nothing_else(agent, noticed_on, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = build(agent).learn(8)
    saves = {tmp_path / "model.zip": model.save, tmp_path / "buffer.pkl": model.save_replay_buffer}
    for path, save in saves.items():
        save(path)
    before = {path: path.read_bytes() for path in saves}
    model.learn(12)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if noticed_on == "fsync":
        monkeypatch.setattr(os, "fsync", no_space)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, limits[1]))
    try:
        for path, save in saves.items():
            with pytest.raises(OSError, match=r"No space|too large"):
                save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_another_pythons_bytecode_is_named_and_never_run(tmp_path):
    DoubleDQN("MlpPolicy", "CartPole-v1", learning_rate=lambda left: left / 100).save(tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "new.zip") as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        for name in new.namelist():
            old.writestr(name, "- Python: 3.11.7" if name == "system_info.txt" else new.read(name))
    assert DoubleDQN.load(tmp_path / "new").lr_schedule(1) == 0.01
    with pytest.raises(ValueError, match=r"learning_rate holds code.*Python 3\.11.*dict\(learning_rate=\.\.\.\)"):
        DoubleDQN.load(tmp_path / "old")
    assert DoubleDQN.load(tmp_path / "old", custom_objects={"learning_rate": 0.5}).lr_schedule(1) == 0.5
