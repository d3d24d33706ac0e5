"""Saving and loading, as functions over a named and versioned state."""

from sb3_qext.learner.persistence.archive import SavedModel, read_model, read_state, write_model
from sb3_qext.learner.persistence.buffer import read_buffer, write_buffer
from sb3_qext.learner.persistence.model import capture, check_algorithm, check_same_network, construct
from sb3_qext.learner.persistence.parts import PARTS, copied_state, restore, restore_copy, state_of_parts
from sb3_qext.learner.persistence.weights import check_some_match, read_parameters

__all__ = [
    "PARTS",
    "SavedModel",
    "capture",
    "check_algorithm",
    "check_same_network",
    "check_some_match",
    "construct",
    "copied_state",
    "read_buffer",
    "read_model",
    "read_parameters",
    "read_state",
    "restore",
    "restore_copy",
    "state_of_parts",
    "write_buffer",
    "write_model",
]
