"""What can be checked of the way to a GPU without one, and one test that needs one."""

import contextlib
import importlib.util
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch as th

from sb3_qext.compile import cuda_graph
from sb3_qext.core.signals import StopSignals
from sb3_qext.learner.execution import Execution
from tests.compile.functions import make_trainer
from tests.compile.updates import ENVS, copies_before_an_update, update_on_meta


@pytest.mark.parametrize(
    ("agent", "optimizer"), [*((agent, "Adam") for agent in ENVS), ("DoubleDQN", "AdamW"), ("DoubleDQN", "RMSprop")]
)
def test_an_update_for_another_device_has_no_input_on_the_cpu(agent, optimizer):
    # A CUDA graph would freeze such an input. With Adam's count of steps, that would scale the learning rate.
    _, inputs = update_on_meta(agent, optimizer_class=getattr(th.optim, optimizer))
    assert {tensor.device.type for tensor in inputs} == {"meta"}


def test_the_copies_to_a_device_do_not_grow_with_the_number_of_new_steps():
    assert 0 < copies_before_an_update("Rainbow", n_new_steps=1) == copies_before_an_update("Rainbow", n_new_steps=64)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is missing")
@pytest.mark.skipif(not hasattr(th._C, "_ensureCUDADeviceGuardSet"), reason="this torch cannot pretend to have a GPU")
@pytest.mark.parametrize("agent", [pytest.param("Rainbow", marks=pytest.mark.slow), "QTOpt"])
def test_triton_builds_every_kernel_and_none_is_chosen_by_timing(agent):
    output = subprocess.check_output([sys.executable, "-m", "tests.compile.dry_run", agent], text=True)
    found = json.loads(output.splitlines()[-1])
    kernels = found["kernels"]
    assert found["launches"] >= len(kernels) > 10
    assert all(kernel["binary"] for kernel in kernels)
    assert {kernel["candidates"] for kernel in kernels} == {1}


def test_a_capture_runs_on_the_device_of_its_tensors_and_refuses_a_mix(monkeypatch):
    cuda, tensor = mock.MagicMock(), th.ones(1, device="meta")
    monkeypatch.setattr(cuda_graph.th, "cuda", cuda)
    transfers = cuda_graph.Transfers(uploads=(False,), downloads=False)
    cuda_graph.CudaGraph(tuple, [tensor], [tensor], [], transfers)
    cuda.device.assert_called_once_with(tensor.device)
    cuda.Stream.assert_called_once_with(tensor.device)
    cuda.graph.assert_called_once_with(cuda.CUDAGraph(), stream=cuda.Stream(), capture_error_mode="thread_local")
    with pytest.raises(RuntimeError, match="one GPU"):
        cuda_graph.CudaGraph(tuple, [tensor], [th.ones(())], [], transfers)


@pytest.mark.parametrize(
    ("device", "compile_update", "n_updates", "mode"),
    [
        ("cuda", "auto", 10_000, "cuda_graph"),
        ("cuda", "auto", 5_000, "eager"),
        ("cpu", "auto", 5_000, "compiled"),
        ("cuda", True, 1, "compiled"),
    ],
)
def test_a_gpu_gets_cuda_graphs_at_once_and_a_large_network_no_lower_threshold(device, compile_update, n_updates, mode):
    execution = Execution(mock.Mock(device=th.device(device)))
    execution.plan(compile_update, n_updates, 50_000_000, False, StopSignals())
    assert execution.mode == mode
    assert execution._change_over.when == ("later" if device == "cpu" else "now")


@pytest.mark.gpu
@pytest.mark.skipif(not th.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("capture_fails", [False, True])
def test_a_cuda_graph_takes_adams_steps_and_a_failed_capture_means_eager(capture_fails, monkeypatch):
    def train(mode):
        weight = th.linspace(1, 2, 5, device=f"cuda:{th.cuda.device_count() - 1}").requires_grad_()
        runner, _ = make_trainer(lambda: weight.square().sum(), th.optim.Adam([weight], lr=0.01), mode)
        for _ in range(50):
            runner()
        assert runner.is_compiled == (mode != "eager" and not capture_fails)
        return weight, weight.grad

    if capture_fails:
        monkeypatch.setattr(th.cuda, "graph", mock.Mock(side_effect=RuntimeError("no capture")))
    with pytest.warns(UserWarning, match="no capture") if capture_fails else contextlib.nullcontext():
        th.testing.assert_close(train("cuda_graph"), train("eager"), rtol=1e-4, atol=1e-5)
