"""
Runs one function of tensors eagerly, compiled, or as a CUDA graph. Knows nothing about RL.

What is imported here, and the optimiser's step, need only torch's public names. The private ones are in ``program``
and the modules below it, which a runner imports when it first compiles.
"""

from sb3_qext.compile.denormals import FlushedDenormals
from sb3_qext.compile.runner import ChangeOver, EagerFallbackWarning, Mode, Runner
from sb3_qext.compile.tensors import Scalar, computed_once, is_tracing

__all__ = [
    "ChangeOver",
    "EagerFallbackWarning",
    "FlushedDenormals",
    "Mode",
    "Runner",
    "Scalar",
    "computed_once",
    "is_tracing",
]
