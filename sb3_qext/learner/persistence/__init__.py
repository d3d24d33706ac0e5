"""Saving and loading, as functions over a named and versioned state."""

from sb3_qext.learner.persistence.archive import SavedModel, read_model, read_state, write_model
from sb3_qext.learner.persistence.buffer import read_buffer, write_buffer
from sb3_qext.learner.persistence.model import capture, check_algorithm, check_same_network, construct, restore_tensors
from sb3_qext.learner.persistence.weights import check_some_match, read_parameters

__all__ = [
    "SavedModel",
    "capture",
    "check_algorithm",
    "check_same_network",
    "check_some_match",
    "construct",
    "read_buffer",
    "read_model",
    "read_parameters",
    "read_state",
    "restore_tensors",
    "write_buffer",
    "write_model",
]
