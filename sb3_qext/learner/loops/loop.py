"""One call of ``learn()`` or ``learn_offline()``: its callbacks, its signals, and the updates that it puts off."""

import contextlib
from collections.abc import Iterator

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import DISABLED, Logger

from sb3_qext.core.purity import has_replaced_methods, is_library_code, overrides
from sb3_qext.core.signals import StopSignals
from sb3_qext.learner.policy import MASKED_EVALUATORS

_CHECK_INTERVAL = 20  # updates


class Loop:
    """What holds while a loop runs. Outside of one, and in a copy, all is as in a new instance."""

    def __init__(self) -> None:
        self.signals = StopSignals()
        self.is_running = False
        #: Whether a callback or a subclass of the user's may change the policy between any two steps
        self.runs_users_code = True
        self._next_check = 0
        #: Whether acting goes through the user's own ``predict``. It is looked up at the first step.
        self.uses_predict: bool | None = None
        #: Whether the network cannot read observations until its first update has found their scale
        self.is_blind = False
        #: Whether the user's code may look at the variables of the loop, such as the infos, or at each of its logs
        self.is_watched = True
        #: Whether the logs go nowhere, so that their values need not be worked out
        self.logs_nothing = False
        #: The step at which a run that resumed without its buffer has collected enough again
        self.refilled_at: float = 0
        self._owed_updates = 0
        self._callback: BaseCallback | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Loop, ()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context of a loop, which SIGTERM leaves quietly."""
        self.is_running, stopped_by_signal = True, True
        try:
            with self.signals:
                yield
                stopped_by_signal = False
            if stopped_by_signal and self._callback is not None:
                self._callback.on_training_end()
        finally:
            # SB3 leaves a callback among its own locals, a cycle that would keep a dropped model and its buffer alive.
            for each in _tree(self._callback):
                getattr(each, "locals", {}).pop("callback", None)
            Loop.__init__(self)

    def attach(self, callback: BaseCallback, model: BaseAlgorithm, needs_masks: bool) -> None:
        """
        Take note of the loop's callbacks, and of any code that the user has given the model or its logger.

        :param needs_masks: Whether to refuse an evaluation without action masks now, rather than when it is due
        """
        for each in _tree(callback) if needs_masks else ():
            if isinstance(each, EvalCallback) and not overrides(each, EvalCallback, "_on_step"):
                raise ValueError(f"The env has action masks, which {type(each).__name__} ignores. {MASKED_EVALUATORS}")
        self._callback = callback
        self.runs_users_code = not all(map(is_library_code, (model, *_tree(callback))))
        # None of SB3's own callbacks reads the infos.
        others = (each for each in _tree(callback) if not type(each).__module__.startswith("stable_baselines3."))
        self.is_watched = not self.is_running or self.runs_users_code or any(others) or has_replaced_methods(model)
        logger = model.logger
        is_plain = type(logger) is Logger and logger.level != DISABLED and not has_replaced_methods(logger)
        self.logs_nothing = is_plain and not logger.output_formats and not self.is_watched

    def policy_may_have_changed(self, n_updates: int) -> bool:
        """Where only the env or a schedule is the user's, it is enough to look now and then."""
        if may_have := self.runs_users_code or n_updates >= self._next_check:
            self._next_check = n_updates + _CHECK_INTERVAL
        return may_have

    def updates_to_make(self, n_due: int, step: int) -> int:
        """Updates on a handful of steps would undo a resumed model's training, so they wait until ``refilled_at``."""
        if step < self.refilled_at:
            self._owed_updates += n_due
            return 0
        n_due, self._owed_updates = n_due + self._owed_updates, 0
        return n_due


def unless_empty(callback: BaseCallback) -> BaseCallback | None:
    """``None`` for the callback that SB3 makes of ``None``."""
    return None if type(callback) is ConvertCallback and callback.callback is None else callback


def _tree(callback: object) -> Iterator[object]:
    """A callback, and all the callbacks and functions that it calls."""
    if callback is not None:
        yield callback
        children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
        for child in (*getattr(callback, "callbacks", ()), *children):
            yield from _tree(child)
