"""
Rewrites of a traced CPU graph that keep its values and save time.

Each depends on shapes and on the kind of processor, never on a timing, so a seed still fixes the result.
"""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import fx

# Multiply-adds from which oneDNN's kernel repays its 10 µs of overhead, and the narrowest side that gains
_ONEDNN_MIN_WORK = 1_500_000
_ONEDNN_MIN_SIDE = 16
# A product with a side this narrow is faster as a loop that fuses with its neighbours than as a library call.
_FUSED_MAX_SIDE = 8
_FUSED_MAX_WORK = 4_000_000
# A few rows times a wide matrix, as in acting, gain only while the matrix is small.
_FEW_ROWS_MAX_WORK = 8_192

_aten = th.ops.aten
_GATHERS = (_aten.index.Tensor, _aten.index_select.default, _aten.gather.default)
# Inductor lowers oneDNN's own operator only for frozen weights, so it goes by another name.
_library = th.library.Library("sb3_qext", "DEF")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
_library.impl(
    "linear", lambda x, weight, bias: th.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], ""), "CPU"
)


def rewrite(graph: fx.Graph) -> None:
    """Apply them all, in place."""
    processor = th.cpu.get_capabilities()
    # MKL keeps to AVX2 on AMD processors, so there oneDNN's AVX-512 kernels are twice as fast.
    onednn_wins = "AMD" in processor["cpu_name"] and processor.get("avx512_f") and th.backends.mkldnn.is_available()
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not (isinstance(value, th.Tensor) and value.is_cpu):
            continue
        if node.target in (_aten.mm.default, _aten.addmm.default) and not node.kwargs:
            *bias, left, right = (_value(argument) for argument in node.args)
            narrowest, work = min(*left.shape, *right.shape), left.numel() * right.shape[1]
            limit = _FUSED_MAX_WORK if min(right.shape) <= _FUSED_MAX_SIDE else _FEW_ROWS_MAX_WORK
            if narrowest <= _FUSED_MAX_SIDE and work <= limit:
                _replace(node, _product_as_loop)
            elif (
                onednn_wins
                and value.dtype == th.float32
                and narrowest >= _ONEDNN_MIN_SIDE
                and work >= _ONEDNN_MIN_WORK
                and all(vector.shape == right.shape[1:] for vector in bias)
            ):
                _replace(node, _product_by_onednn)
        elif _must_not_fuse(node):
            with graph.inserting_after(node):
                kept = graph.call_function(computed_once, (node,))
            kept.meta["val"] = value
            node.replace_all_uses_with(kept, lambda user: user is not kept)  # noqa: B023


def computed_once(tensor: th.Tensor) -> th.Tensor:
    """A free view that makes the compiler keep ``tensor``, where it would repeat its formula in each reader's loop."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def _value(argument: Any) -> th.Tensor:
    return argument.meta["val"]


def _replace(node: fx.Node, product: Callable[..., th.Tensor]) -> None:
    *bias, left, right = node.args
    node.target, node.args = product, (left, right, *(bias or [None]))


def _product_as_loop(left: th.Tensor, right: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    product = (left[:, :, None] * right).sum(1)
    return (product if bias is None else product + bias).contiguous()


def _product_by_onednn(left: th.Tensor, right: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    return th.ops.sb3_qext.linear(left.contiguous(), right.T, bias)


def _must_not_fuse(node: fx.Node) -> bool:
    value = _value(node)
    # Fused, Adam's bias correction is recomputed for every vector of weights.
    is_scalar_power = value.dim() == 0 and node.target is _aten.pow.Scalar
    # Fused with the change to channels-last, a gather of frames goes byte by byte, and takes 30 times as long.
    return is_scalar_power or (value.dim() >= 4 and node.target in _GATHERS)
