"""
Compiles an agent's update for a GPU that is not there, and prints what it found as JSON.

The update is traced on the ``meta`` device, which is then renamed to ``cuda:0``. Inductor writes its kernels for fake
tensors and a made-up H100, and Triton builds them. Nothing is launched. The stand-ins cannot be taken back, so this
runs as a process of its own.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch as th
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.compile.updates import copies_before_an_update, update_on_meta

GPU = th.device("cuda:0")
# In the generated code: a Triton kernel, a product in cuBLAS, or an operator that Inductor leaves to torch
LAUNCH = re.compile(r"^[^#\n]*(?:\.run|extern_kernels\.\w+|aten\.[\w.]+)\(", re.MULTILINE)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2_048,
    max_threads_per_block=1_024,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=232_448,
    shared_memory_per_multiprocessor=233_472,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
    warp_size=32,
)


def pretend_to_have_a_gpu():
    from torch._dynamo.device_interface import CudaInterface
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    th._C._ensureCUDADeviceGuardSet()
    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0, "device_count": 1}
    for name, answer in answers.items():
        setattr(th.cuda, name, lambda *_, answer=answer, **__: answer)
        setattr(CudaInterface, name, staticmethod(getattr(th.cuda, name)))
    CudaInterface.Worker.get_device_properties = th.cuda.get_device_properties
    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    th.utils._triton.has_triton = lambda *_, **__: True

    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = lambda: None


def on_gpu(graph, inputs):
    for node in graph.graph.nodes:
        node.kwargs = fx.node.map_aggregate(node.kwargs, lambda value: GPU if value == th.device("meta") else value)
    graph.recompile()
    with FakeTensorMode():
        return graph, [th.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=GPU) for each in inputs]


def main(agent):
    graph, inputs = update_on_meta(agent, net_arch=[128, 128])
    n_copies = copies_before_an_update(agent)
    pretend_to_have_a_gpu()

    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from sb3_qext.compile.cache import code_for

    kernels, sources = [], []
    GraphLowering.save_output_code = sources.append

    def build_without_loading(kernel, *_, **__):
        n_candidates = len(kernel.configs)
        kernel._precompile_worker()
        kernels.append({"candidates": n_candidates, "binary": len(kernel.compile_results[0].kernel.asm["cubin"])})

    CachingAutotuner.precompile = build_without_loading
    # Worker processes would not have the stand-ins.
    with config.patch(
        compile_threads=1, use_static_cuda_launcher=False, joint_graph_constant_folding=False, fx_graph_cache=False
    ):
        code_for(*on_gpu(graph, inputs))
    calls = LAUNCH.findall(sources[-1].partition("def call(")[2])
    print(json.dumps({"launches": len(calls), "copies": n_copies, "kernels": kernels}))


if __name__ == "__main__":
    main(sys.argv[1])
