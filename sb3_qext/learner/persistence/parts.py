"""The state of a learner's parts: in its file, and in a copy of it."""

import copy
import dataclasses
from typing import Any

from stable_baselines3.common.logger import Logger

from sb3_qext.learner.clock import Clock, Run
from sb3_qext.learner.persistence.archive import SavedModel, State
from sb3_qext.learner.persistence.model import restore_tensors
from sb3_qext.replay import access

#: The attributes that are saved by :func:`state_of_parts`, or built again
PARTS = (
    *("_clock", "_adapter", "_generators", "_targets", "_execution", "_loop", "_collector", "lr_schedule"),
    *("_masked", "_transposed", "_statistics", "_chosen"),
)


def state_of_parts(model: Any) -> State:
    """By saved name."""
    # What is still as it was chosen is chosen again on loading, perhaps for another number of envs.
    return dict.fromkeys(model._still_chosen()) | {
        "normalization": model.normalization,
        "state/env": {"masked": model._masked, "transposed": model._transposed},
        "state/clock": dataclasses.asdict(model._clock),
        "state/generators": model._generators.state(),
        "state/target_moves": {name: target.last_move for name, target in model._targets.items()},
    }


def restore(model: Any, saved: SavedModel, continue_generators: bool) -> None:
    """Build a model whose attributes have been loaded, and give its parts their state."""
    state, clock = saved.state, saved.state["state/clock"]
    model._clock = Clock(**clock | {"paused": Run(**clock["paused"])})
    if model._clock.offline:  # a checkpoint of learn_offline()
        model._switch_runs()
    model._masked, model._transposed = state["state/env"]["masked"], state["state/env"]["transposed"]
    model._statistics = state["normalization"]
    model._setup_model()
    restore_tensors(model, saved)
    for name, target in model._targets.items():
        target.last_move = state["state/target_moves"][name]
    if continue_generators and "state/generators" in state:
        model._generators.restore(state["state/generators"])
        if model._adapter is not None:  # the first seed would replay the run's first episodes
            model._adapter.seed(model._generators.new_seed())


def copied_state(model: Any) -> dict[str, Any]:
    """For ``copy`` and ``pickle``. The adapter carries the env, and a logger's open files cannot be copied."""
    adapter = None if model.env is None else model._current_adapter()
    state = vars(model) | {"env": None, "_vec_normalize_env": None, "_adapter": adapter}
    if "_logger" in state and model.logger.output_formats:
        state |= {"_logger": Logger(None, []), "_custom_logger": False}
    return state


def restore_copy(model: Any, state: dict[str, Any]) -> None:
    """Give a new object what :func:`copied_state` returned."""
    vars(model).update(state, _clock=copy.copy(state["_clock"]))
    if model._clock.offline:
        model._switch_runs()
    if (adapter := model._adapter) is not None:
        model.env, model._vec_normalize_env = adapter.env, adapter.normalizer
    if model.replay_buffer is not None:
        model.replay_buffer.device = model.device
        access.connect_env(model.replay_buffer, model.env, model.replay_buffer_kwargs)
