import gc
import io
import os
import random
import re
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch as th
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from sb3_qext.compile import ChangeOver, EagerFallbackWarning, FlushedDenormals, Scalar
from sb3_qext.compile.denormals import flushing
from sb3_qext.compile.optimizer import GuardedStep
from sb3_qext.compile.tracing import trace
from tests.compile.functions import CPU, make_runner


def test_compiled_calls_see_the_same_random_numbers_and_current_scalars():
    def run(mode):
        total, factor = th.zeros(3), Scalar(CPU)

        def function(draws, x):
            total.mul_(0.5).add_(factor.tensor * x + draws.normal(3) + draws.uniform(3, dtype=th.float64))
            return (total * 2,)

        runner, results = make_runner(function, mode=mode), []
        for step in range(4):
            factor.set(step)
            results.append(runner(th.full((3,), 10.0 + step))[0])
        assert runner.is_compiled == (mode == "compiled")
        return th.stack(results)

    th.testing.assert_close(run("compiled"), run("eager"))


def test_each_call_and_each_request_gets_new_numbers():
    runner = make_runner(lambda draws: (draws.normal(2).clone(), draws.normal(2).clone()))
    numbers = th.cat([th.cat(runner()) for _ in range(3)])
    assert len(numbers.unique()) == 12


def test_tracing_changes_no_tensor():
    count, average, other = th.zeros(()), th.ones(4), th.ones(4)

    def function():
        count.add_(1)
        average.mul_(0.5)
        other.add_(average)
        return ()

    traced = trace(function, ())
    assert (count.item(), average.sum().item(), other.sum().item()) == (0, 4, 4)
    th.fx.GraphModule({}, traced.graph)(*traced.captured)
    assert (count.item(), average.sum().item(), other.sum().item()) == (1, 2, 6)


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class ReadsItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", th.zeros(()))

    def forward(self, x):
        return x * self.count.add_(1).item()


class UsesNumpy(nn.Module):
    def forward(self, x):
        return x + np.random.rand()


class UsesRandom(nn.Module):
    def forward(self, x):
        return x + random.random()


@pytest.mark.parametrize("module", [Branches, ReadsItsBuffer, UsesNumpy, UsesRandom])
def test_what_a_trace_would_freeze_runs_eagerly_with_one_warning(module):
    def run(mode):
        np.random.seed(0)
        random.seed(0)
        network = module()
        runner = make_runner(lambda draws, x: (network(x),), mode)
        results = [runner(th.tensor([value]))[0].item() for value in (1.0, -2.0, 3.0, -4.0)]
        th.save(network.state_dict(), io.BytesIO())  # holds no fake tensor
        assert not runner.is_compiled
        return results

    with pytest.warns(EagerFallbackWarning) as caught:
        results = run("compiled")
    assert len(caught) == 1
    assert results == run("eager")


def test_no_compiler_means_eager(tmp_path):
    # In a process of its own, since torch remembers what it has found out about the compiler.
    program = (
        "from sb3_qext import DoubleDQN\n"
        "model = DoubleDQN('MlpPolicy', 'CartPole-v1', learning_starts=0, compile_update=True).learn(20)\n"
        "print(model._n_updates, model.is_compiled)"
    )
    environment = os.environ | {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["5", "False"]
    assert result.stderr.count("EagerFallbackWarning: Running without compilation") == 1


def test_eager_training_imports_no_private_name_and_a_missing_one_means_eager():
    program = (
        "import sys, torch.utils._python_dispatch as dispatch\n"
        "from sb3_qext import Rainbow\n"
        "Rainbow('MlpPolicy', 'CartPole-v1', learning_starts=10, compile_update=False).learn(30)\n"
        "print(*(module.__file__ for name, module in sys.modules.items() if name.startswith('sb3_qext')), sep='\\n')\n"
        "del dispatch._disable_current_modes\n"
        "model = Rainbow('MlpPolicy', 'CartPole-v1', learning_starts=10, compile_update=True).learn(30)\n"
        "assert model._n_updates and not model.is_compiled"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr.count("EagerFallbackWarning: Running without compilation: cannot import name") == 1
    sources = "".join(Path(file).read_text("utf-8") for file in result.stdout.splitlines())
    assert "class GuardedStep" in sources
    assert not re.findall(r"\b(?:th|torch)(?:\.\w+)*\._[a-zA-Z]\w*|from torch\S* import _\w+", sources)


@pytest.mark.parametrize(("mode", "when"), [("eager", "now"), ("compiled", "now"), ("compiled", "later")])
def test_a_dropped_runner_frees_its_tensors_without_the_garbage_collector(mode, when):
    def train():
        weight, data = nn.Parameter(th.ones(3)), np.ones(3, np.float32)
        step, table = GuardedStep(th.optim.Adam([weight]), CPU, 0), th.from_numpy(data)

        def function(draws):
            with th.enable_grad():
                loss = (weight * table).sum()
            return step(loss, 10)

        change_over = ChangeOver(when)
        runner = make_runner(function, mode, change_over=change_over)
        for _ in range(3):
            runner()
        change_over.when = "now"
        runner()
        assert runner.is_compiled == (mode == "compiled")
        return [weakref.ref(each) for each in (runner, step, weight, data)]

    th.optim.Adam(
        [nn.Parameter(th.ones(1))]
    )  # the first one imports modules, which leaves its caller's frame in a cycle
    gc.disable()
    try:
        assert [reference() for reference in train()] == [None] * 4
    finally:
        gc.enable()


def test_a_scalar_on_apples_gpu_is_not_float64():
    with FakeTensorMode():
        assert Scalar(th.device("mps"), th.float64).tensor.dtype == th.float32
    assert Scalar(CPU, th.float64).tensor.dtype == th.float64


@pytest.mark.parametrize("n_threads", [1, 2])
def test_denormals_are_flushed_on_every_thread_and_only_inside(n_threads):
    before, tiny = th.get_num_threads(), th.full((1_000_000,), 1e-30)
    th.set_num_threads(n_threads)
    try:
        assert (tiny * 1e-10).view(th.int32).all()
        with FlushedDenormals():
            flushed = tiny * 1e-10
        assert not flushed.view(th.int32).any()
        assert (tiny * 1e-10).view(th.int32).all()
        assert not flushing()
    finally:
        th.set_num_threads(before)
