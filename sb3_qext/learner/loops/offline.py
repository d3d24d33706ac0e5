"""The loop of ``learn_offline()``, in which each update is one step for callbacks, logs and schedules."""

import time
from typing import TYPE_CHECKING

from stable_baselines3.common.callbacks import BaseCallback

if TYPE_CHECKING:
    from sb3_qext.learner.learner import Learner


def run_offline(model: "Learner", callback: BaseCallback, log_interval: int | None) -> None:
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
