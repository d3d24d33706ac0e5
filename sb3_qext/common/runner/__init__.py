"""Runs one function of tensors eagerly, compiled, or as a CUDA graph. Knows nothing about RL."""

from sb3_qext.common.runner.denormals import FlushedDenormals
from sb3_qext.common.runner.draws import Draws
from sb3_qext.common.runner.kernels import computed_once
from sb3_qext.common.runner.runner import EagerFallbackWarning, Mode, Runner, Scalar
from sb3_qext.common.runner.tracing import is_tracing
from sb3_qext.common.runner.watch import Watch

__all__ = [
    "Draws",
    "EagerFallbackWarning",
    "FlushedDenormals",
    "Mode",
    "Runner",
    "Scalar",
    "Watch",
    "computed_once",
    "is_tracing",
]
