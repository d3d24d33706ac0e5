"""The plain data as which a :class:`StepBuffer` is saved, in the present format and in earlier ones."""

import pickle
import zlib
from typing import Any

import numpy as np
import torch as th

from sb3_qext.core.files import FORMAT_VERSION
from sb3_qext.replay.priorities import Priorities
from sb3_qext.replay.store.frames import Layout

# Attributes that a saved buffer leaves out, or holds in a plain form under another name
_DERIVED = {"device", "obs_shape", "action_dim", "layouts", "priorities", "adding_greedy"}
_PRIVATE = {"_store", "_generator", "_n_admitted", "_no_endings", "_max_bytes", "_sure_rows"}


def settings_of(buffer: Any) -> dict[str, Any]:
    """All that is saved but the steps."""
    return {
        "format_version": FORMAT_VERSION,
        # The settings, under their public names, and whatever a subclass keeps
        "attributes": {name: value for name, value in vars(buffer).items() if name not in _DERIVED | _PRIVATE},
        "nbytes": buffer.nbytes,
        "layouts": {key: layout._asdict() | {"dtype": layout.dtype.str} for key, layout in buffer.layouts.items()},
        "generator": buffer._generator.get_state().numpy(),
        "priorities": None if buffer.priorities is None else buffer.priorities.dump(),
        "n_prioritized": buffer._n_admitted,
    }


def restore_settings(buffer: Any, state: dict[str, Any]) -> None:
    """Check ``state``, bring it up to the present format in place, and give a new object its attributes."""
    if "format_version" not in state:
        state.update(_from_format_1(state))
    elif checksum(state["store"]) != state["checksum"]:
        raise pickle.UnpicklingError("the steps of the replay buffer do not match their checksum")
    vars(buffer).update(state["attributes"], device=th.device("cpu"))
    buffer._derive()
    buffer.layouts = {
        key: Layout(**each | {"dtype": np.dtype(each["dtype"])}) for key, each in state["layouts"].items()
    }
    buffer._generator = th.Generator().set_state(th.tensor(state["generator"]))


def restore_steps(buffer: Any, state: dict[str, Any]) -> None:
    """Fill an empty buffer that has its settings."""
    if state["store"] is not None:
        buffer._store = buffer._new_store(held=state["nbytes"])
        buffer._store.restore(state["store"])
    if state["priorities"] is not None:
        buffer.priorities = Priorities.restored(buffer.store.capacity, state["priorities"])
        buffer._n_admitted = state["n_prioritized"]


def checksum(part: Any, so_far: int = 0) -> int:
    """The CRC-32 of all the raw bytes in nested dicts and lists."""
    if isinstance(part, bytes | bytearray | pickle.PickleBuffer):
        return zlib.crc32(part, so_far)
    if isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            so_far = checksum(each, so_far)
    return so_far


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """
    Format 1 recorded terminations alone, and for goals which of them were failures.

    Any other end of an episode becomes a time limit, which bootstraps just the same. Running episodes are cut.
    No action is known to have been greedy.
    """
    if "goals" in state:
        state["attributes"]["goal_rewards"] = (0.0, 1.0)
        state["referee"] = None
        if not state["needs_env"] and state["attributes"]["goal_tolerance"] is None:
            state["attributes"]["goal_tolerance"] = 0.05  # the default of the time, by which it was judging
    if (store := state["store"]) is None:
        return state | {"nbytes": 0}

    fields, n_envs = store["fields"], state["attributes"]["n_envs"]
    terminated = _joined(fields.pop("terminated"), bool)
    rows = np.arange(len(terminated)) // n_envs
    last_rows = _joined(store["last_row_of_episode"], np.int32)[_joined(store["episode_of_step"], np.int32)]
    newest_row = (store["n_added"] - 1) % state["attributes"]["buffer_size"]
    timeouts = (rows == last_rows) & (rows != newest_row) & ~terminated
    fields["endings"] = [np.stack([terminated | timeouts, timeouts], 1).astype(np.float32).tobytes()]
    fields["greedy"] = [bytes(len(terminated))]
    if "failed" in fields:
        fields["succeeded"] = [(terminated & ~_joined(fields.pop("failed"), bool)).tobytes()]
    store["starting_envs"] = list(range(n_envs))
    return state | {"nbytes": sum(len(piece) for pool in store["pools"].values() for piece in pool["frames"])}


def _joined(pieces: list[Any], dtype: Any) -> np.ndarray:
    return np.frombuffer(b"".join(pieces), dtype)
