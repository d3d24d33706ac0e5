"""Turns a closure over tensors into one compiled graph. All use of torch's compiler is here."""

import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from sb3_qext.common.runner.matmul import route_to_onednn

TensorFunction = Callable[..., Sequence[th.Tensor]]


class ScalarsStayTensors(TorchFunctionMode):
    """Lets an optimiser's own ``step`` be traced: its step count and learning rate never become Python numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is th.Tensor.item:
            return args[0]
        if func is th.Tensor.addcdiv_ and th.is_tensor(kwargs.get("value")):
            return args[0].add_(kwargs["value"] * args[1] / args[2])
        if func is th.Tensor.add_ and th.is_tensor(kwargs.get("alpha")):
            return args[0].add_(kwargs["alpha"] * args[1])
        return func(*args, **kwargs)


def trace(function: TensorFunction, arguments: Sequence[th.Tensor]) -> tuple[fx.GraphModule, list[th.Tensor]]:
    """
    Record what ``function`` does, without doing it.

    :return: A graph, and the tensors that the function closes over. The graph takes them after ``arguments``.
    """
    before = _host_random_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the eager call has shown those that concern the user
        traced = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    if _host_random_state() != before:
        raise RuntimeError("it draws from NumPy's or Python's generator")

    graph = traced.graph
    for node in reversed(graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # optimisers label their steps
            graph.erase_node(node)
    route_to_onednn(graph)
    captured = _lift_captured_tensors(traced)
    return fx.GraphModule({}, graph), captured


def compile_graph(graph: fx.GraphModule, inputs: list[th.Tensor]) -> TensorFunction:
    """Compile with Inductor. The result checks nothing, so it must get tensors laid out as ``inputs`` are."""
    options = {"cpp_wrapper": inputs[0].is_cpu, "size_asserts": False, "compile_threads": 1, "fallback_random": True}
    with warnings.catch_warnings(), th.no_grad():
        warnings.simplefilter("ignore")
        return th._inductor.compile(graph, inputs, options)  # type: ignore[arg-type]


def _lift_captured_tensors(traced: fx.GraphModule) -> list[th.Tensor]:
    # The tracer stores captured tensors as constants, which the compiler would fold or copy.
    graph = traced.graph
    lifted: dict[int, tuple[fx.Node, th.Tensor]] = {}
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(traced, node.target)
        if id(tensor) not in lifted:
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                lifted[id(tensor)] = graph.placeholder(f"captured_{len(lifted)}"), tensor.detach()
        node.replace_all_uses_with(lifted[id(tensor)][0])
        graph.erase_node(node)
    for node in graph.find_nodes(op="placeholder"):
        node.meta.clear()  # Inductor expects example values on all inputs or on none
    graph.set_codegen(fx.graph.CodeGen())
    return [tensor for _, tensor in lifted.values()]


def _host_random_state() -> tuple[object, str]:
    with np.printoptions(threshold=1_000):
        return random.getstate(), repr(np.random.get_state(legacy=False))
