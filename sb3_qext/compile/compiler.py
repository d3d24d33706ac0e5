"""Compiles a traced graph with Inductor, which is kept away from its usual folders in the shared temporary one."""

import contextlib
import copy
import logging
import operator
import os
import warnings
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import torch as th
from torch import fx
from torch._guards import TracingContext, tracing
from torch._inductor import codecache, config, cpu_vec_isa, ir, lowering, mkldnn_ir
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from sb3_qext.compile.kernels import LINEAR
from sb3_qext.compile.tracing import Code

_SETTINGS = {
    "size_asserts": False,
    # Dropout then draws the same numbers as in eager code.
    "fallback_random": True,
    # A shared cache is not the user's own.
    "fx_graph_remote_cache": False,
    # The trial builds for each instruction set take four seconds. Without them, the real build fails just as well.
    "cpp.vec_isa_ok": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}
# On a CPU the whole graph becomes one C++ library, so workers would have nothing to share.
# Precompiled headers take five seconds to make, and save one in each build.
_CPU_SETTINGS = {"cpp_wrapper": True, "compile_threads": 1, "cpp_cache_precompile_headers": False} | (
    {"aot_inductor.enable_line_tables": False} if hasattr(config.aot_inductor, "enable_line_tables") else {}
)
# Kernels that are chosen by timing add in different orders from run to run, and then a seed does not fix the result.
_GPU_SETTINGS = {
    "cpp_wrapper": False,
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "shape_padding": False,
    "deterministic": True,
}

# This function only allocates tensors and calls the kernels. At -O3 it takes GCC twice as long as all of those.
_ENTRY = "void inductor_entry_impl("
_LIGHTLY_OPTIMIZED = '#if defined(__GNUC__) && !defined(__clang__)\n__attribute__((optimize("O1")))\n#endif\n'


def compile_graph(graph: fx.GraphModule, inputs: list[th.Tensor], folder: Path) -> tuple[Code, Path | None]:
    """
    Return the graph's code, and the library that holds it if that runs on its own.

    :param folder: Inductor's cache for this graph
    """
    settings = _SETTINGS | (_CPU_SETTINGS if all(tensor.is_cpu for tensor in inputs) else _GPU_SETTINGS)
    with _building_in(folder), config.patch(settings):
        return _compile(graph, inputs, folder)


def _compile(graph: fx.GraphModule, inputs: list[th.Tensor], folder: Path) -> tuple[Code, Path | None]:
    # Torch wraps the generated code in layers that take longer than a small network does, so we reach in for the core.
    cores: list[Any] = []

    def compile_core(lowered: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        core = compile_fx_inner(lowered, *args, **kwargs)
        # The layers are needed if they change the inputs or outputs, as when inputs that are written to share memory.
        if _count_inputs_and_outputs(lowered) == _count_inputs_and_outputs(graph):
            cores.append(core)
        return core

    codecache.CppWrapperCodeCache.cache_clear()  # or a library might come from an earlier build's folder
    with (
        warnings.catch_warnings(),
        th.no_grad(),
        tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True))),  # or nothing is cached
        th._functorch.config.patch(enable_autograd_cache=False),  # a hit would skip compile_core
    ):
        warnings.simplefilter("ignore")
        options = {"post_grad_custom_post_pass": _KeepOffsets()}
        wrapped: Any = compile_fx(copy.deepcopy(graph), inputs, compile_core, options, ignore_shape_env=True)
    if not cores:
        return lambda tensors: wrapped(*tensors), None
    libraries = [*folder.glob("*/*.main.so"), *folder.glob("*/*.main.pyd")]
    runs_on_its_own = config.cpp_wrapper and len(libraries) == 1 and not cores[0].constants
    return cores[0].current_callable, libraries[0] if runs_on_its_own else None


def _count_inputs_and_outputs(graph: fx.GraphModule) -> tuple[int, int]:
    outputs: Any = graph.graph.output_node().args[0]
    return len(graph.graph.find_nodes(op="placeholder")), len(outputs)


@contextlib.contextmanager
def _building_in(folder: Path) -> Iterator[None]:
    """Only for one build, so that the user's own ``torch.compile`` keeps its folders and its ways."""
    write = codecache.write

    def write_source(content: Any, extension: str, *args: Any, **kwargs: Any) -> tuple[str, str]:
        if extension.endswith("cpp"):
            content = content.replace(f"\n{_ENTRY}", f"\n{_LIGHTLY_OPTIMIZED}{_ENTRY}")
        return write(content, extension, *args, **kwargs)

    has_avx512 = th.backends.cpu.get_cpu_capability() == "AVX512"
    with (
        _replaced(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton")),
        _replaced(vars(codecache), write=write_source),
        # With torch's CUDA build and no GPU, it would say "No CUDA runtime is found", which a CPU's code does not need.
        _replaced(vars(logging.getLogger("torch.utils.cpp_extension")), disabled=True),
        _replaced(vars(cpu_vec_isa), **({"valid_vec_isa_list": lambda: [_PlainAVX512()]} if has_avx512 else {})),
    ):
        yield


class _PlainAVX512(cpu_vec_isa.VecAVX512):
    """Torch's own makes a trial build for each extension of AVX-512. They serve only kernels that we never ask for."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


@contextlib.contextmanager
def _replaced(mapping: MutableMapping[str, Any], **entries: Any) -> Iterator[None]:
    before = {name: mapping[name] for name in entries if name in mapping}
    mapping.update(entries)
    try:
        yield
    finally:
        for name in entries.keys() - before.keys():
            del mapping[name]
        mapping.update(before)


class _KeepOffsets(CustomGraphPass):
    """
    Drops ``computed_once`` where it has come to stand on a part of a tensor, since it would lose the part's offset.

    That happens when Inductor removes a copy as needless. Before: ``as_strided(x[2])``, which once was
    ``as_strided(x[2].clone())`` and would now read ``x[0]``. After: ``x[2]``.
    """

    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=th.ops.aten.as_strided.default):
            source, *layout = node.args
            value = source.meta["val"]
            changes_nothing = layout == [list(value.shape), list(value.stride())] and not node.kwargs
            if changes_nothing and _is_part(source):
                node.replace_all_uses_with(source)
                graph.erase_node(node)

    def uuid(self) -> bytes:
        """Inductor caches only graphs whose passes have one."""
        return get_hash_for_files((__file__,))


def _is_part(node: Any) -> bool:
    """Whether views lead here from a tensor of another size. The recorded offsets date from before the removal."""
    if node.target is operator.getitem:
        return getattr(node.args[0].target, "is_view", False)
    if not getattr(node.target, "is_view", False):
        return False
    return node.meta["val"].numel() != node.args[0].meta["val"].numel() or _is_part(node.args[0])


@lowering.register_lowering(LINEAR, type_promotion_kind=None)
def _call_onednn(x: Any, weight: Any, bias: Any) -> Any:
    """A call from C++. Inductor's own lowering takes only frozen weights, and would copy transposed ones."""
    operands = [_without_gaps(x), _without_gaps(weight, may_be_transposed=True)]
    # The call is linear(x, weight, bias, activation, its scalars, its algorithm). Tensors and constants go apart.
    constants: list[Any] = ["none", [-1], ""]
    if bias is None:
        constants.insert(0, None)
    else:
        operands.append(_without_gaps(bias))
    layout = ir.FixedLayout(x.get_device(), x.get_dtype(), [x.get_size()[0], weight.get_size()[0]])
    return ir.TensorBox.create(mkldnn_ir._create_output_node(mkldnn_ir.LinearUnary(layout, operands, constants)))


def _without_gaps(operand: Any, may_be_transposed: bool = False) -> Any:
    """
    The operand, or a dense copy of it. For any other layout oneDNN has only a reference kernel, 100 times as slow.

    The trace cannot tell: Inductor itself may pad rows, drop a copy, or place a tensor inside a concatenation.
    """
    operand = ir.ExternKernel.realize_input(operand)
    shape = operand.get_size()
    is_transposed = may_be_transposed and operand.get_stride()[0] == 1
    strides = [1, shape[0]] if is_transposed else ir.FlexibleLayout.contiguous_strides(shape)
    return ir.ExternKernel.require_exact_strides(operand, strides)
