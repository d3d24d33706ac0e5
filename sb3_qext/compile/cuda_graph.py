"""One launch for all the kernels of a function, and for the copies between them and the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch as th


class Transfers(NamedTuple):
    """
    :param uploads: For each argument, whether callers have it on the host
    :param downloads: Whether callers want the results on the host
    """

    uploads: tuple[bool, ...]
    downloads: bool


class CudaGraph:
    """
    Replays the kernels of ``code``. A call overwrites what the one before has left on the GPU.

    Making one executes nothing.

    :param arguments: Examples of what calls will pass, on the GPU
    :param captured: The rest of the code's inputs
    :param examples: Of the code's outputs
    """

    def __init__(
        self,
        code: Callable[[list[th.Tensor]], Sequence[th.Tensor]],
        arguments: list[th.Tensor],
        captured: list[th.Tensor],
        examples: Sequence[th.Tensor],
        transfers: Transfers,
    ) -> None:
        device, *others = {tensor.device for tensor in [*arguments, *captured]}
        if others:  # a replay would go on using the values that they had at the capture
            raise RuntimeError("a CUDA graph needs all its tensors on one GPU")
        fixed = [argument.clone() for argument in arguments]
        self._inboxes = [_pinned(each) if up else each for each, up in zip(fixed, transfers.uploads, strict=True)]
        self._outboxes = [_pinned(example) for example in examples] if transfers.downloads else []
        self._held = code, fixed, captured  # the graph has only their addresses
        self._device, self._finished = device, th.cuda.Event()
        self._may_be_reading = any(transfers.uploads) and not transfers.downloads
        # Torch's default stream for captures stays on the device where it was first used.
        with th.cuda.device(device):
            self._graph = th.cuda.CUDAGraph()
            # Other threads, such as a logger's or an env's, may go on using the GPU.
            with th.cuda.graph(self._graph, stream=th.cuda.Stream(device), capture_error_mode="thread_local"):
                for tensor, inbox in zip(fixed, self._inboxes, strict=True):
                    if inbox is not tensor:
                        tensor.copy_(inbox, non_blocking=True)
                self._outputs = code([*fixed, *captured])
                for outbox, output in zip(self._outboxes, self._outputs, strict=False):
                    outbox.copy_(output, non_blocking=True)

    def __call__(self, *arguments: th.Tensor) -> Sequence[th.Tensor]:
        if self._may_be_reading:  # the last replay must have fetched its arguments
            self._finished.synchronize()
        for inbox, argument in zip(self._inboxes, arguments, strict=True):
            inbox.copy_(argument)
        self._graph.replay()
        if self._outboxes:
            th.accelerator.current_stream(self._device.index).synchronize()
            return [outbox.clone() for outbox in self._outboxes]
        if self._may_be_reading:
            self._finished.record(th.cuda.current_stream(self._device))
        return self._outputs


def _pinned(example: th.Tensor) -> th.Tensor:
    return th.empty(example.shape, dtype=example.dtype, pin_memory=True)
