"""Another process builds the code while training goes on, and neither its speed nor its fate changes the result."""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_qext import DoubleDQN, EagerFallbackWarning, QTOpt
from sb3_qext.compile import ChangeOver, builder, cache, compiler, program
from sb3_qext.compile.builder import Builder
from sb3_qext.learner import execution
from tests.compile.functions import make_runner

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there is a builder forked")

ORPHAN = """
import os, runpy, signal, subprocess, sys, time

def build():
    subprocess.run(["sh", "-c", f"echo $$ > {sys.argv[2]}.new; mv {sys.argv[2]}.new {sys.argv[2]}; exec sleep 60"])

builder = runpy.run_path(sys.argv[1])["Builder"](build)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.01)
print(builder.pid, flush=True)
"""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.parametrize(
    "ending", ["", "os.kill(os.getpid(), signal.SIGKILL)", "raise KeyboardInterrupt"], ids=["exit", "kill", "Ctrl-C"]
)
def test_a_builder_and_its_compiler_end_with_their_parent(ending, tmp_path):
    command = [sys.executable, "-c", ORPHAN + ending, builder.__file__, tmp_path / "pid"]
    (pid,) = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.split()
    assert eventually(lambda: has_ended(pid) and has_ended((tmp_path / "pid").read_text().strip()))


def test_a_dropped_builder_ends_and_holds_no_pipe_open_meanwhile():
    reader, writer = os.pipe()
    running = Builder(lambda: time.sleep(60))
    os.close(writer)
    assert select.select([reader], [], [], 30)[0]
    assert running.is_running()
    os.close(reader)
    pid = running.pid
    del running
    assert not Path(f"/proc/{pid}").exists()


def test_a_builder_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(builder, "_PATIENCE_SECONDS", 0.05)
    running = Builder(threading.Event().wait)
    assert running.wait(lambda: False)
    assert has_ended(running.pid)


def test_a_builder_can_compute_after_its_parent_has_used_several_threads(tmp_path):
    th.set_num_threads(2)
    try:
        ones = th.ones(1_000_000) * 1
        running = Builder(lambda: (tmp_path / "sum").write_text(f"{(ones * 2).sum():.0f} {th.get_num_threads()}"))
        assert eventually(lambda: not running.is_running())
    finally:
        th.set_num_threads(1)
    assert (tmp_path / "sum").read_text() == "2000000 2"


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """
    An empty cache, two cores, and a compiler whose code is the graph itself. It gives the processes that have compiled.

    In another process that compiler first calls ``builds.aside``.
    """
    parent, log = os.getpid(), tmp_path / "builds"

    def builds():
        return ["here" if int(pid) == parent else "aside" for pid in log.read_text().split()]

    def compile_graph(graph, inputs, folder):
        if os.getpid() != parent:
            builds.aside()
        with log.open("a") as file:
            print(os.getpid(), file=file)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "built").touch()
        return None, folder / "built"

    def code_for(graph, inputs, original=cache.code_for):
        original(graph, inputs)
        return lambda tensors: graph(*tensors)

    builds.aside = lambda: None
    log.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(program, "can_build_aside", lambda: True)
    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    monkeypatch.setattr(cache, "_load", lambda library: None)
    monkeypatch.setattr(cache, "code_for", code_for)
    monkeypatch.setattr(execution, "_EAGER_UPDATES", 8)
    return builds


def make(**options):
    settings = {"learning_starts": 20, "batch_size": 8, "buffer_size": 100, "train_freq": 1, "exploration_fraction": 0}
    return DoubleDQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [8]}, seed=0, **settings | options)


def train(**options):
    """The first 16 updates of a long run. It gives the weights, and the number of updates that were eager."""
    compiled = []

    def watch(variables, _):
        model = variables["self"]
        compiled.append(model.is_compiled)
        return model._n_updates < 16

    model = make(**options).learn(100_000, watch, log_interval=None)
    return model.policy.parameters_to_vector().tobytes(), 16 - sum(compiled) + model.is_compiled


def test_a_slow_builder_and_a_warm_cache_give_the_same_run_and_only_a_build_is_announced(builds, capsys):
    builds.aside = lambda: time.sleep(0.3)
    cold = train(verbose=1)
    assert cold[1] == 9  # the call that changes over is eager too
    lines = [line.partition(",")[0] for line in capsys.readouterr().out.splitlines() if "Compiling" in line]
    assert sorted(lines) == ["Compiling the choice of actions", "Compiling the update"]
    assert train(verbose=1) == cold
    assert "Compiling" not in capsys.readouterr().out
    assert builds() == ["aside", "aside"]


@pytest.mark.parametrize("cause", ["killed", "one core"])
def test_without_a_builder_the_run_compiles_at_the_same_update(cause, builds, monkeypatch, capsys):
    builds.aside = lambda: os.kill(os.getpid(), signal.SIGKILL)
    monkeypatch.setattr(program, "can_build_aside", lambda: cause != "one core")
    assert train()[1] == 9
    assert builds() == ["here", "here"]
    assert not capsys.readouterr().out


def test_a_build_that_fails_means_eager_with_one_warning(builds, monkeypatch, capfd):
    monkeypatch.setattr(compiler, "compile_graph", lambda *_: 1 / 0)
    with pytest.warns(EagerFallbackWarning, match="division by zero") as caught:
        assert train()[1] == 16
    assert len(caught) == 1
    assert not capfd.readouterr().err


def test_ctrl_c_ends_the_wait_for_the_builder(builds, monkeypatch):
    builds.aside = lambda: time.sleep(60)
    wait = Builder.wait

    def interrupt_and_wait(self, is_interrupted):
        if not is_interrupted():
            signal.raise_signal(signal.SIGINT)
        return wait(self, is_interrupted)

    monkeypatch.setattr(Builder, "wait", interrupt_and_wait)
    model, handler = make(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.learn(100_000)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert model._n_updates <= 9
    assert builds() == []


def test_the_real_compiler_works_in_a_builder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(program, "can_build_aside", lambda: True)
    change_over = ChangeOver("later")
    runner = make_runner(lambda draws, x: (x * 3,), "compiled", change_over=change_over)
    for _ in range(2):
        runner(th.ones(1))
    monkeypatch.delattr(compiler, "compile_graph")  # the builder has its own copy by now
    change_over.when = "now"
    assert [runner(th.full((1,), 2.0))[0].item() for _ in range(2)] == [6, 6]
    assert runner.is_compiled


def predicts_compiled(model, observations, n_calls=1):
    for _ in range(n_calls):
        model.predict(observations, deterministic=True)
    actor = model._execution._predictor.actor
    return actor is not None and actor.runner.is_compiled


@pytest.fixture
def few_predictions(monkeypatch):
    for name, count in {"PREDICTIONS_TO_TRACE": 5, "CONTINUOUS_PREDICTIONS_TO_REPAY": 10}.items():
        monkeypatch.setattr(execution, f"_{name}", count)


def test_predictions_never_wait_for_the_builder_and_follow_the_shape_in_use(builds, few_predictions, tmp_path):
    builds.aside = lambda: eventually((tmp_path / "go").exists)
    model, one, many = make(), np.zeros(4, np.float32), np.zeros((3, 4), np.float32)
    assert not predicts_compiled(model, one, 20)
    (tmp_path / "go").touch()
    assert eventually(lambda: predicts_compiled(model, one))
    assert predicts_compiled(make(), one, 7)  # from the cache
    model.predict(many, deterministic=True)
    assert eventually(lambda: predicts_compiled(model, many) and len(builds()) == 2)
    assert builds() == ["aside", "aside"]


def test_on_one_core_predictions_are_compiled_only_once_that_repays(builds, few_predictions, monkeypatch):
    monkeypatch.setattr(program, "can_build_aside", lambda: False)
    monkeypatch.setattr(execution, "_PREDICTIONS_TO_REPAY", 30)
    model = make()
    assert not predicts_compiled(model, np.zeros(4, np.float32), 34)
    assert predicts_compiled(model, np.zeros(4, np.float32))


def test_continuous_predictions_change_over_at_one_call_whatever_is_cached(builds, few_predictions):
    for _ in range(2):
        model = QTOpt("MlpPolicy", "Pendulum-v1", buffer_size=100, policy_kwargs={"net_arch": [8]})
        assert not predicts_compiled(model, np.zeros(3, np.float32), 14)
        assert predicts_compiled(model, np.zeros(3, np.float32))
    assert builds() == ["aside"]
