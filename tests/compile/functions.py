"""Short ways to run a function through the compiler."""

import torch as th

from sb3_qext.compile import Runner
from sb3_qext.compile.cache import code_for
from sb3_qext.compile.optimizer import GuardedStep
from sb3_qext.compile.rewrites import rewritten
from sb3_qext.compile.tracing import trace
from sb3_qext.core.draws import Draws

CPU = th.device("cpu")


def compiled(function, *arguments):
    """The results of the compiled code itself, with no check and no fallback."""
    traced = trace(function, arguments)
    inputs = [*arguments, *traced.captured]
    return code_for(rewritten(traced.graph), inputs)(inputs)


def make_runner(function, mode="eager", device=CPU, change_over=None):
    runner = Runner(function, Draws(th.Generator().manual_seed(0), device), change_over)
    runner.mode = mode
    return runner


def make_trainer(loss, optimizer, mode="eager", max_grad_norm=10):
    """A runner that takes one step on ``loss(*arguments)`` and returns the loss, and its guarded step."""
    device = optimizer.param_groups[0]["params"][0].device
    step = GuardedStep(optimizer, device, 10)

    def update(draws, *arguments):
        with th.enable_grad():
            value = loss(*arguments)
        step(value, max_grad_norm)
        return (value.detach(),)

    return make_runner(update, mode, device), step
