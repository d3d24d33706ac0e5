"""One gradient step that a non-finite loss cannot spoil."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from sb3_qext.common.runner import Scalar
from sb3_qext.common.runner.tracing import ScalarsStayTensors, is_tracing

# These keep all that affects a step in tensors. Another class may count steps in Python, which a trace would freeze.
_TRACEABLE = (th.optim.Adam, th.optim.AdamW, th.optim.RMSprop, th.optim.SGD, RMSpropTFLike)
_FUSABLE = (th.optim.Adam, th.optim.AdamW)


class GuardedStep:
    """
    Differentiates, clips and steps with the optimiser's own code, without reading a value on the host.

    After a non-finite loss or gradient, steps change no weight until :meth:`raise_if_diverged` reports it.

    :param n_updates: The number of updates so far, by which a failed one is named
    """

    def __init__(self, optimizer: th.optim.Optimizer, device: th.device, n_updates: int) -> None:
        self.optimizer = optimizer
        self._learning_rate = Scalar(device)
        #: The number of the update under way, counted from 1
        self.number = th.tensor(n_updates + 1, device=device)
        self._first_failure = th.zeros((), dtype=th.int64, device=device)

    @property
    def traceable(self) -> bool:
        """Whether the optimiser's step can be compiled."""
        return type(self.optimizer) in _TRACEABLE

    def set_learning_rate(self, rate: float) -> None:
        """Use ``rate`` from now on, for every parameter."""
        self._learning_rate.set(rate)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def __call__(self, loss: th.Tensor, max_grad_norm: float) -> th.Tensor:
        """Take a step, and return whether it counted."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        found = th.autograd.grad(loss, parameters, allow_unused=True)
        gradients = {p: gradient for p, gradient in zip(parameters, found, strict=True) if gradient is not None}
        norm = th.linalg.vector_norm(th.stack([th.linalg.vector_norm(gradient) for gradient in gradients.values()]))

        sound = (loss + norm).isfinite() & (self._first_failure == 0)
        self._first_failure.add_(self.number * (~sound & (self._first_failure == 0)))
        self.number.add_(1)

        scale = (max_grad_norm / (norm + 1e-6)).clamp(max=1) if math.isfinite(max_grad_norm) else 1.0
        try:
            for parameter, gradient in gradients.items():
                if gradient.stride() != parameter.stride():  # the fused step pairs numbers by their place in memory
                    gradient = th.empty_like(parameter).copy_(gradient)
                parameter.grad = th.where(sound, gradient * scale, 0)
            self._step(sound)
        finally:
            for parameter in gradients:
                parameter.grad = None
        return sound

    def raise_if_diverged(self) -> None:
        """Report the first failed update since the last call. This waits for the device."""
        if number := int(self._first_failure):
            self._first_failure.zero_()
            raise ValueError(
                f"Training diverged: update {number} had a non-finite loss or gradient. The weights are those from "
                "before it. Try a lower learning_rate, or scale the rewards and observations."
            )

    def _step(self, sound: th.Tensor) -> None:
        rate = self._learning_rate.tensor * sound
        if is_tracing(rate):
            with self._overridden(lr=rate, foreach=False, fused=False, capturable=False), ScalarsStayTensors():
                self.optimizer.step()
        elif type(self.optimizer) in _FUSABLE and rate.device.type in ("cpu", "cuda"):
            for state in self.optimizer.state.values():
                state["step"] = state["step"].to(rate.device)  # loading leaves it on the CPU
            with self._overridden(lr=rate, foreach=False, fused=True, capturable=False):
                self.optimizer.step()
        elif rate.is_meta or sound:
            self.optimizer.step()

    @contextlib.contextmanager
    def _overridden(self, **settings: Any) -> Iterator[None]:
        # Only for one step: saved with the optimiser, such flags would tie the file to a device.
        groups = self.optimizer.param_groups
        before = [{name: group[name] for name in settings if name in group} for group in groups]
        for group, own in zip(groups, before, strict=True):
            group.update({name: settings[name] for name in own})
        try:
            yield
        finally:
            for group, own in zip(groups, before, strict=True):
                group.update(own)
