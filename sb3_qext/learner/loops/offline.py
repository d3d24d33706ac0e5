"""The loop of ``learn_offline()``, in which each update is one step for callbacks, logs and schedules."""

import time
from typing import TYPE_CHECKING

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

if TYPE_CHECKING:
    from sb3_qext.learner.learner import Learner


def run_offline(
    model: "Learner",
    gradient_steps: int,
    callback: MaybeCallback,
    log_interval: int | None,
    tb_log_name: str | None,
    reset_num_timesteps: bool,
    progress_bar: bool,
) -> None:
    """Pause the online run, whose counters this one shares, for so many updates."""
    model._switch_runs()
    try:
        with model._loop.running():
            if reset_num_timesteps:
                model.num_timesteps, model._clock.progress = 0, 0.0
            model._total_timesteps = model.num_timesteps + gradient_steps
            if not model._custom_logger:
                name = tb_log_name or model.algorithm
                model._logger = configure_logger(model.verbose, model.tensorboard_log, name, reset_num_timesteps)
            callback = model._init_callback(callback, progress_bar)
            model._begin(callback, gradient_steps)
            _make_updates(model, callback, log_interval)
        model._end()
    finally:
        model._switch_runs()


def _make_updates(model: "Learner", callback: BaseCallback, log_interval: int | None) -> None:
    """Make updates until the model has reached its planned number, or a callback stops it."""
    first, start = model.num_timesteps, time.perf_counter()
    # SB3's progress bar reads its length from here.
    callback.on_training_start({"self": model, "total_timesteps": model._total_timesteps}, {})
    while model.num_timesteps < model._total_timesteps:
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._advance(model._steps_per_update())
        model.train(1)
        model.num_timesteps += 1
        if not callback.on_step():
            break
        if log_interval is not None and model.num_timesteps % log_interval == 0:
            model._record_training(diagnostics=bool(model.logger.output_formats))
            model.logger.record("time/fps", int((model.num_timesteps - first) / (time.perf_counter() - start)))
            model.logger.dump(model.num_timesteps)
    callback.on_training_end()
