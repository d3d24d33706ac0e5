"""The way from a function to compiled code that can be trusted: trace, rewrite, compile, try out and compare."""

import contextlib
from collections.abc import Callable, Sequence

import torch as th

from sb3_qext.compile import cache, rounding
from sb3_qext.compile.builder import Builder, can_build_aside
from sb3_qext.compile.cuda_graph import CudaGraph, Transfers
from sb3_qext.compile.rewrites import rewritten
from sb3_qext.compile.tracing import Code, trace

_Function = Callable[..., Sequence[th.Tensor]]


class Program:
    """
    The trace of ``function``, on its way to compiled code.

    Nothing that the function can see changes. Call :meth:`try_out`, then the function itself with the same arguments,
    and pass its results to :meth:`checked_against`.

    :param transfers: Those of a CUDA graph, if the kernels are to be replayed as one where they run on such a device
    """

    def __init__(self, function: _Function, arguments: Sequence[th.Tensor], transfers: Transfers | None) -> None:
        self._trace = trace(function, arguments)
        self._n_arguments = len(arguments)
        self._inputs = [*arguments, *self._trace.captured]
        self._gpus = list({tensor.device for tensor in self._inputs if tensor.is_cuda})
        self._transfers = transfers if self._gpus else None
        self._graph = rewritten(self._trace.graph)
        self._folder = cache.folder_for(self._graph, self._inputs)
        self._builder: Builder | None = None
        #: Whether an earlier run has compiled it
        self.is_cached = cache.is_built(self._folder)
        self._has_library = cache.has_library(self._folder)

    def build_aside(self) -> None:
        """Have another process compile it, if that can be done. A fork cannot use a GPU."""
        if not self.is_cached and can_build_aside() and all(tensor.is_cpu for tensor in self._inputs):
            with contextlib.suppress(OSError):  # there is no room for another process
                self._builder = Builder(lambda: cache.code_for(self._graph, self._inputs))

    def loads_at_once(self) -> bool:
        """Whether :meth:`try_out` would need neither the compiler nor the builder."""
        if self._builder is not None and not self._builder.is_running():
            self._builder, self._has_library = None, cache.has_library(self._folder)
        return self._has_library

    def wait(self, is_interrupted: Callable[[], bool]) -> bool:
        """Wait for the builder, if there is one. Return ``False`` if that was interrupted."""
        return self._builder is None or self._builder.wait(is_interrupted)

    def try_out(self, arguments: Sequence[th.Tensor]) -> None:
        """Load the code, or else compile it here. Run it once, on copies of the tensors that it writes to."""
        self._inputs = [*arguments, *self._trace.captured]
        self._code = cache.code_for(self._graph, self._inputs)
        self._before = self._copied(self._inputs)
        self._trial = self._outcome(self._code)
        if self._transfers:  # only now, since kernels cannot load while they are being captured
            self._trial = self._outcome(lambda inputs: self._bound(inputs)(*inputs[: self._n_arguments]))

    def checked_against(self, results: Sequence[th.Tensor]) -> _Function:
        """Return the compiled function if its trial agrees with the eager call that gave ``results``, or else raise."""
        parameters, graph = self._trace.parameters, self._trace.graph
        eager = [*results, *(parameter.grad for parameter in parameters), *self._written(self._inputs)]
        if not rounding.explains(self._trial, eager, self._written(self._before), graph, self._outcome):
            raise RuntimeError("the compiled code and the eager code differ by more than rounding")

        call, n_results = self._bound(self._inputs), len(results)
        if not parameters:
            return call

        def call_and_set_gradients(*arguments: th.Tensor) -> Sequence[th.Tensor]:
            outputs = call(*arguments)
            for place, parameter in enumerate(parameters, n_results):
                parameter.grad = outputs[place]
            return outputs[:n_results]

        return call_and_set_gradients

    def _bound(self, inputs: list[th.Tensor]) -> _Function:
        """The code as a function of the arguments alone. The rest of its inputs are those among ``inputs``."""
        code, arguments, captured = self._code, inputs[: self._n_arguments], inputs[self._n_arguments :]
        if self._transfers:
            outputs = self._trial[: len(self._trial) - len(self._trace.written)]
            return CudaGraph(code, arguments, captured, outputs, self._transfers)
        return lambda *arguments: code([*arguments, *captured])

    def _outcome(self, code: Code) -> list[th.Tensor]:
        """Run ``code`` from a copy of the first state. Return its outputs, then the tensors that it has written to."""
        inputs = self._copied(self._before)
        with th.no_grad(), th.random.fork_rng(self._gpus, device_type="cuda"):  # dropout must repeat its draws
            return [*code(list(inputs)), *self._written(inputs)]

    def _written(self, inputs: list[th.Tensor]) -> list[th.Tensor]:
        return [inputs[place] for place in self._trace.written]

    def _copied(self, inputs: list[th.Tensor]) -> list[th.Tensor]:
        """The inputs, with a copy for all memory that gets written to. Tensors that shared it share the copy."""
        copies = {storage: storage.clone() for storage in {each.untyped_storage() for each in self._written(inputs)}}
        return [
            tensor.new_empty(0).set_(copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
            if (storage := tensor.untyped_storage()) in copies
            else tensor
            for tensor in inputs
        ]
