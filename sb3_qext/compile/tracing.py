"""Turns a closure over tensors into one graph, whose inputs include the tensors that it closed over."""

import operator
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from sb3_qext.compile.tensors import STAND_INS, is_tracing

#: Runs a graph. It takes a list of inputs, which it may empty. It checks nothing, so they must be laid out as ever.
Code = Callable[[list[th.Tensor]], Sequence[th.Tensor]]


class Trace(NamedTuple):
    """
    What a function does.

    :param graph: It takes the function's arguments, then ``captured``. It returns the function's results, then a
        gradient for each of ``parameters``.
    :param captured: The tensors that the function closes over
    :param parameters: Those whose ``grad`` the function sets
    :param written: The places of the graph's inputs that it writes to
    """

    graph: fx.Graph
    captured: list[th.Tensor]
    parameters: list[th.Tensor]
    written: list[int]


def trace(function: Callable[..., Sequence[th.Tensor]], arguments: Sequence[th.Tensor]) -> Trace:
    """Record what ``function`` does, without doing it."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    effects = _Effects()
    parameters: list[th.Tensor] = []

    def recorded(*inputs: th.Tensor) -> tuple[th.Tensor | None, ...]:
        with effects:
            results = function(*inputs)
        parameters.extend(each for each in effects.gradients if each.grad is not None and is_tracing(each.grad))
        return *results, *(parameter.grad for parameter in parameters)

    token = STAND_INS.set((FakeTensor,))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the eager call has shown those that concern the user
            traced = make_fx(recorded, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
    finally:
        STAND_INS.reset(token)
        effects.undo()
    numpy_has_drawn = pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(numpy_state)
    if numpy_has_drawn or random.getstate() != python_state:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        raise RuntimeError("it draws from NumPy's or Python's generator")

    graph = traced.graph
    for node in reversed(graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # optimisers label their steps
            graph.erase_node(node)
    captured = _lift_captured_tensors(traced)
    owners = {memory_owner(target) for node in graph.nodes for target in written_by(node)}
    written = [place for place, node in enumerate(graph.find_nodes(op="placeholder")) if node in owners]
    return Trace(graph, captured, parameters, written)


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that a node writes to."""
    if not isinstance(node.target, th._ops.OpOverload):
        return []
    declared = node.target._schema.arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False)) | node.kwargs
    names = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    if given.get("training"):  # batch normalisation does not declare these writes
        names += ["running_mean", "running_var"]
    found: list[fx.Node] = []
    fx.map_arg([given.get(name) for name in names], found.append)
    return found


def memory_owner(node: Any) -> fx.Node:
    """The node that allocates this one's memory, found by going back through views and in-place operators."""
    while node.target is operator.getitem or _returns_its_operand(node.target):
        node = node.kwargs.get("out", node.args[0])
    return node


def _returns_its_operand(target: object) -> bool:
    return isinstance(target, th._ops.OpOverload) and any(result.alias_info for result in target._schema.returns)


class _Effects(TorchDispatchMode):
    """
    Notes what a trace does to real tensors, so that it can be undone.

    The function may set their ``grad``, and torch really executes arithmetic whose operands are all real.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Each parameter that was used, with its ``grad`` at that time
        self.gradients: dict[th.Tensor, th.Tensor | None] = {}
        self._values: dict[th.Tensor, th.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is th.ops.aten._local_scalar_dense.default:  # on such a result it would succeed, and freeze the value
            raise RuntimeError("it reads a tensor's value on the host")
        operands = [argument for argument in args if isinstance(argument, th.Tensor)]
        for operand in operands:
            if operand.requires_grad and operand.is_leaf and not is_tracing(operand):
                self.gradients.setdefault(operand, operand.grad)
        if func._schema.is_mutable and operands and not any(map(is_tracing, operands)):
            with _disable_current_modes():
                self._values.setdefault(operands[0], operands[0].detach().clone())
        return func(*args, **(kwargs or {}))

    def undo(self) -> None:
        for tensor, value in reversed(self._values.items()):
            tensor.detach().copy_(value)
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient


def _lift_captured_tensors(traced: fx.GraphModule) -> list[th.Tensor]:
    """Make inputs of the tensors that the tracer has stored as constants, which the compiler would fold or copy."""
    graph = traced.graph
    lifted: dict[th.Tensor, fx.Node] = {}
    names = {node.target for node in graph.find_nodes(op="get_attr")}
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(traced, node.target)
        if tensor not in lifted:
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                lifted[tensor] = graph.placeholder(f"captured_{len(lifted)}")
            lifted[tensor].meta = node.meta
        node.replace_all_uses_with(lifted[tensor])
        graph.erase_node(node)
    for name in names:  # the module is part of a cycle, which would keep them until the next full collection
        delattr(traced, name)
    graph.set_codegen(fx.graph.CodeGen())
    return [tensor.detach() for tensor in lifted]
