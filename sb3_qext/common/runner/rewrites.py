"""Rewrites of a traced CPU graph that keep its values and save time."""

import sys
from collections.abc import Callable
from typing import Any

import torch as th
from torch import fx

from sb3_qext.common.runner import kernels

_aten = th.ops.aten
_GATHERS = (_aten.index.Tensor, _aten.index_select.default, _aten.gather.default)


def rewrite(graph: fx.Graph) -> None:
    """Apply them all, in place."""
    for node in list(graph.nodes):
        value = _value(node)
        if value is None or not value.is_cpu or node.op != "call_function":
            continue
        if node.target in (_aten.mm.default, _aten.addmm.default) and not node.kwargs:
            *bias, left, right = node.args
            node.target, node.args = kernels.product, (left, right, *bias)
        elif node.target is _aten.relu.default and _only_feeds(product := node.prev, node, kernels.product):
            node.target, node.args, node.kwargs = kernels.product, product.args, {"relu": True}
            graph.erase_node(product)
        elif node.target is _aten.div.Tensor and value.dtype == th.float32 and _divides_many_by_one(node):
            node.target = kernels.quotient
        elif node.target is _aten.linalg_vector_norm.default and _is_whole_norm(node):
            node.target, node.args = kernels.matrix_norm, node.args[:1]
        elif node.target is _aten.clone.default and node.kwargs.get("memory_format") == th.channels_last:
            _change_layout_early(node)
        # Fused, the clipping factor and Adam's bias correction are recomputed for every vector of weights.
        is_broadcast = not value.dim() and not all(_has_axes(user, 0) for user in node.users)
        # Fused with the change to channels-last, a gather of frames goes byte by byte, and takes 30 times as long.
        if is_broadcast or (value.dim() >= 4 and node.target in _GATHERS):
            _apply(kernels.computed_once, node)


def _change_layout_early(clone: fx.Node) -> None:
    """For a stack of four frames, do it before the bytes become floats."""
    node = clone
    while _only_feeds(source := node.all_input_nodes[0], node, _aten.div.Tensor, _aten._to_copy.default):
        node = source
    frames = _value(source)
    if frames is not None and frames.dtype == th.uint8 and frames.shape[1] == 4 and sys.byteorder == "little":
        with clone.graph.inserting_before(node):
            node.replace_input_with(source, clone.graph.call_function(kernels.channels_last, (source,)))


def _apply(function: Callable[[th.Tensor], th.Tensor], node: fx.Node) -> None:
    """Put ``function`` between a node and all its readers."""
    with node.graph.inserting_after(node):
        result = node.graph.call_function(function, (node,))
    result.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(result, lambda user: user is not result)


def _only_feeds(source: fx.Node, reader: fx.Node, *targets: object) -> bool:
    """Whether ``source`` is one of these operators, and has no other reader."""
    return source.target in targets and list(source.users) == [reader] and "relu" not in source.kwargs


def _divides_many_by_one(node: fx.Node) -> bool:
    return _has_axes(node.args[1], 0) and not _has_axes(node, 0)


def _is_whole_norm(node: fx.Node) -> bool:
    return _has_axes(node.args[0], 2) and node.args[1:] in ((), (2,)) and not node.kwargs


def _has_axes(argument: Any, count: int) -> bool:
    return (value := _value(argument)) is not None and value.dim() == count


def _value(argument: Any) -> th.Tensor | None:
    value = argument.meta.get("val") if isinstance(argument, fx.Node) else None
    return value if isinstance(value, th.Tensor) else None
