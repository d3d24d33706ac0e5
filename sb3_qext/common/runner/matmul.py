"""
Sends large matrix products to oneDNN where that beats torch's default.

MKL keeps to AVX2 on AMD processors, so there oneDNN's AVX-512 kernels are twice as fast. The choice
depends on the processor and the shapes, never on a timing, so a seed still fixes the result.
"""

import torch as th
from torch import fx

# Multiply-adds from which the faster kernel repays oneDNN's 10 µs of overhead, and the narrowest side that gains
_MIN_WORK = 1_500_000
_MIN_SIDE = 16

_aten = th.ops.aten
# Inductor lowers oneDNN's own operator only for frozen weights, so it goes by another name.
_library = th.library.Library("sb3_qext", "DEF")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
_library.impl(
    "linear", lambda x, weight, bias: th.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], ""), "CPU"
)


def route_to_onednn(graph: fx.Graph) -> None:
    """Rewrite the large float32 products of a traced graph, in place."""
    processor = th.cpu.get_capabilities()
    if not ("AMD" in processor["cpu_name"] and processor.get("avx512_f") and th.backends.mkldnn.is_available()):
        return
    for node in list(graph.nodes):
        if node.target in (_aten.mm.default, _aten.addmm.default) and not node.kwargs and _gains(node):
            *bias, left, right = node.args
            with graph.inserting_before(node):
                weight = graph.call_function(_aten.t.default, (right,))
                product = graph.call_function(th.ops.sb3_qext.linear.default, (left, weight, *(bias or [None])))
            node.replace_all_uses_with(product)
            graph.erase_node(node)


def _gains(node: fx.Node) -> bool:
    *bias, left, right = (argument.meta["val"] for argument in node.args)  # type: ignore[union-attr]
    return (
        left.is_cpu
        and left.dtype == th.float32
        and all(vector.shape == right.shape[1:] for vector in bias)
        and min(*left.shape, *right.shape) >= _MIN_SIDE
        and left.numel() * right.shape[1] >= _MIN_WORK
    )
