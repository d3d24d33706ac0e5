"""Runs a learner's update, its acting and its predictions: eagerly, or compiled where that is safe and pays."""

import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_qext.compile import ChangeOver, EagerFallbackWarning, Mode, Runner
from sb3_qext.compile.optimizer import GuardedStep
from sb3_qext.core.generators import Generators
from sb3_qext.core.observations import Arrays
from sb3_qext.core.purity import is_pure
from sb3_qext.core.signals import StopSignals
from sb3_qext.learner.acting import Actor
from sb3_qext.learner.metrics import Metrics
from sb3_qext.learner.policy import Policy
from sb3_qext.learner.update import Update

if TYPE_CHECKING:
    from sb3_qext.compile.guard import Guard

# Compiling takes as long as this many eager updates of a small network lose.
_UPDATES_TO_REPAY = 10_000
# On a CPU, an update with this many multiply-adds a pass counts as two.
_WORK_OF_A_SMALL_UPDATE = 10_000_000
# These run while another process compiles. They are few, since a run whose code is cached must make them too.
_EAGER_UPDATES = 200
# Deterministic predictions after which they are compiled, if compile_update asks for that
_PREDICTIONS_IF_ASKED = 100
# With "auto", so many take as long as tracing does. Then the code is loaded, or another process builds it.
_PREDICTIONS_TO_TRACE = 2_000
# After so many more, a call waits for the code. Continuous actions take longer to choose, and so repay it sooner.
_PREDICTIONS_TO_REPAY, _CONTINUOUS_PREDICTIONS_TO_REPAY = 100_000, 20_000
_MAX_REBUILDS = 8


class Execution:
    """
    Owns the mode, and all that is built for it. None of that is saved or copied: it is built again on demand.

    :param mode: That of the execution which this one is a copy of
    :param n_updates: The updates that have run so far, which count towards repaying a compilation
    """

    def __init__(self, generators: Generators, mode: Mode = "eager", n_updates: int = 0) -> None:
        self.mode, self._generators, self._n_updates = mode, generators, n_updates
        self.metrics = Metrics()
        self._step: GuardedStep | None = None
        self._n_rebuilds = self._n_eager_updates = self._last_eager_update = 0
        self._change_over = ChangeOver()
        self._predictor = _Predictor(generators)
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._generators, self.mode, self._n_updates)

    @property
    def is_compiled(self) -> bool:
        """Whether the update goes through the compiler's code."""
        return self._runner is not None and self._runner.is_compiled

    def raise_if_diverged(self) -> None:
        """Report the first failed update since the last call. This waits for the device."""
        if self._step is not None:
            self._step.raise_if_diverged()

    def forget(self) -> None:
        """Let go of the update and the actor, and with them of the buffer and the tensors that they use."""
        self.update: Update | None = None
        self._runner: Runner | None = None
        self._guard: Guard | None = None
        self._actor: Actor | None = None
        self._inputs: tuple[Any, ...] = ()

    def plan(
        self, compile_update: bool | str, n_updates: float, work: int, verbose: bool, signals: StopSignals
    ) -> None:
        """
        Choose the mode from the work ahead, never from the time taken, so that a seed still fixes the result.

        :param work: About the multiply-adds of one pass through the networks
        :param verbose: Whether to say what is being compiled
        :param signals: Those that stop the run
        """
        device = self._generators.device
        mode = _mode(compile_update, device)
        # A GPU loses its time between the kernels, so there a larger network gains no more.
        weight = 1 + work / _WORK_OF_A_SMALL_UPDATE if device.type == "cpu" else 1
        if compile_update == "auto" and self.mode == "eager":
            repays = (self._n_updates + n_updates) * weight >= _UPDATES_TO_REPAY
            mode = mode if repays and _may_trace() else "eager"
        if mode != self.mode:
            self.forget()
        self.mode, self._n_rebuilds = mode, 0
        n_eager = min(_EAGER_UPDATES, int(_UPDATES_TO_REPAY / weight / 5))  # leave a short run most of its gain
        self._n_eager_updates = n_eager if compile_update == "auto" and device.type == "cpu" else 0
        self._change_over.verbose, self._change_over.signals = verbose, signals
        if self.update is None or not self._n_eager_updates:
            self._put_off_change_over()

    def _put_off_change_over(self) -> None:
        self._last_eager_update = self._n_updates + self._n_eager_updates
        self._change_over.when = "later" if self._n_eager_updates else "now"

    def is_current(self, inputs: tuple[Any, ...], check_policy: bool) -> bool:
        """
        Whether the update was made from these ``inputs``, and nothing else that it takes as constant has changed.

        :param check_policy: Whether to compare the policy's modules too, which takes a tenth of a small update
        """
        return (
            self.update is not None
            and self.update.source.constants() == self._constants
            and inputs == self._inputs
            and not (check_policy and self._guard and (self._guard.changed() or not self.update.step.traceable))
        )

    def install(self, update: Update, inputs: tuple[Any, ...], users_code: Sequence[Any]) -> None:
        """
        Run ``update`` from now on.

        :param inputs: What it was made from
        :param users_code: The classes and functions of the user's that it runs
        """
        if self.update is not None:
            self._n_rebuilds += 1
            self._actor = None
        policy = update.objective.policy
        if self._n_rebuilds > _MAX_REBUILDS:
            self._stay_eager("a setting or a module's attribute that the update uses keeps changing")
        elif not update.step.traceable:
            self._stay_eager(f"the optimiser {type(policy.optimizer).__name__} is not known to trace")
        elif self.mode != "eager":
            self._stay_eager(_obstacle(users_code, update.objective.modules(), policy.optimizer))
        self.update, self._step, self._inputs, self._guard = update, update.step, inputs, None
        self._constants = update.source.constants()
        self._runner = Runner(update, self._generators.draws("training", "update"), self._change_over, "the update")
        self._put_off_change_over()
        self._may_be_random = bool(users_code) or any("Dropout" in type(each).__name__ for each in policy.modules())

    def run_update(self) -> None:
        """Make one update."""
        update, runner = self.update, self._runner
        assert update is not None and runner is not None
        runner.mode, staged = self.mode, update.source.stage()
        if self._may_be_random:
            with self._generators.as_global():
                update.finish(runner(*staged))
        else:
            update.finish(runner(*staged))
        self._n_updates += 1
        if self._n_updates == self._last_eager_update:
            self._change_over.when = "now"
        if runner.failed:  # it has warned, which acting need not do again
            self.mode = "eager"
        elif self._guard is None and self.mode != "eager":  # only now does the optimiser's state exist
            self._guard = _guard(update.objective.modules(), update.step.optimizer)

    def check_actor(self) -> None:
        """Notice what the user's code has done to the policy since the last step."""
        if self._actor is not None and self._actor.is_outdated():
            self._actor = None
            self._n_rebuilds += self.update is None  # otherwise the update's own rebuild counts it
            if self._n_rebuilds > _MAX_REBUILDS:
                self._stay_eager("a module's attribute that acting uses keeps changing")

    def act(self, policy: Policy, observations: Arrays) -> np.ndarray:
        """The best actions while learning, under any noise that the policy has."""
        actor = self._actor
        if actor is None or not actor.fits(policy, observations):
            if self.mode != "eager":
                self._stay_eager(_obstacle(policy.users_code(), policy.acting_modules()))
            draws = self._generators.draws("training", "actor")
            guard = None if self.mode == "eager" else _guard(policy.acting_modules())
            actor = self._actor = Actor(policy, observations, draws, False, guard, self._change_over)
        actions = actor(observations, self.mode)
        if actor.runner.failed:  # the update would fail to compile too, and warn again
            self.mode = "eager"
        return actions

    def predict(self, policy: Policy, observations: Arrays, compile_update: bool | str) -> np.ndarray:
        """The deterministic actions. Those of one batch shape are compiled, once they have been asked for often."""
        return self._predictor(policy, observations, compile_update)

    def _stay_eager(self, reason: str | None) -> None:
        """If there is a reason, give up compiling until the next :meth:`plan`."""
        if reason is not None and self.mode != "eager":
            self.mode = "eager"
            EagerFallbackWarning.issue(reason)


class _Predictor:
    """Deterministic actions, compiled for the batch shape that is in use."""

    def __init__(self, generators: Generators) -> None:
        self._generators = generators
        self._change_over = ChangeOver()
        self.actor: Actor | None = None
        self._n_misses = self._n_attempts = self._n_until_waiting = 0

    def __call__(self, policy: Policy, observations: Arrays, compile_update: bool | str) -> np.ndarray:
        is_auto = compile_update == "auto"
        if not compile_update or (is_auto and not _may_trace()):
            return policy.choose(observations, True)
        if (actor := self.actor) is not None and actor.fits(policy, observations):
            self._n_misses, self._n_until_waiting = 0, self._n_until_waiting - 1
            if not self._n_until_waiting:
                self._change_over.when = "now"
            if actor.runner.failed or actor.runner.is_putting_off():  # eager code needs no guard, which takes time
                return policy.choose(observations, True)
            if not actor.is_outdated():
                return actor(observations, _mode(compile_update, self._generators.device))
            self.actor = None
        self._n_misses += 1
        on_cpu = self._generators.device.type == "cpu"
        if is_auto:  # each attempt doubles the wait, so a shape or a policy that keeps changing is seldom traced
            is_due = self._n_misses >= (_PREDICTIONS_TO_TRACE if on_cpu else _PREDICTIONS_TO_REPAY) << self._n_attempts
        else:
            is_due = self.actor is None and self._n_misses >= _PREDICTIONS_IF_ASKED
        if is_due and not (self.actor and self.actor.runner.failed):
            self._n_misses, self._n_attempts = 0, self._n_attempts + 1
            if _obstacle(policy.users_code(), policy.acting_modules()) is None:
                self._start(policy, observations, may_put_off=is_auto and on_cpu)
        return policy.choose(observations, True)

    def _start(self, policy: Policy, observations: Arrays, may_put_off: bool) -> None:
        if not may_put_off:
            self._change_over.when = "now"
        elif isinstance(policy.action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            self._change_over.when, self._n_until_waiting = "once built", _PREDICTIONS_TO_REPAY
        else:  # an env would amplify the rounding of a continuous action, so the time taken must not decide it
            self._change_over.when, self._n_until_waiting = "later", _CONTINUOUS_PREDICTIONS_TO_REPAY
        draws, guard = self._generators.draws("prediction"), _guard(policy.acting_modules())
        self.actor = Actor(policy, observations, draws, True, guard, self._change_over)


def _mode(compile_update: bool | str, device: th.device) -> Mode:
    """The mode of whatever is worth compiling."""
    if compile_update == "cuda_graph" or (compile_update == "auto" and device.type == "cuda"):
        return "cuda_graph"
    return "compiled" if compile_update else "eager"


def _may_trace() -> bool:
    """Tracing patches ``nn.Module`` for the whole process, which is not safe beside other training threads."""
    return threading.current_thread() is threading.main_thread()


def _obstacle(
    users_code: Iterable[Any], modules: Iterable[nn.Module], optimizer: th.optim.Optimizer | None = None
) -> str | None:
    """Why compiled code could not be trusted to do what eager code does, if there is a reason."""
    for code in users_code:
        if not is_pure(code):
            name = getattr(code, "__qualname__", code)
            return f"{name} is your own code, and is compiled only if you declare it @sb3_qext.pure"
    try:
        return "a module, a parameter or the optimiser has a hook" if _guard(modules, optimizer).has_hooks else None
    except AttributeError as error:
        return f"this version of torch lacks something that compiling needs ({error})"


def _guard(modules: Iterable[nn.Module], optimizer: th.optim.Optimizer | None = None) -> "Guard":
    from sb3_qext.compile.guard import Guard  # it uses private names of torch, which eager training must not need

    return Guard(modules, optimizer)
