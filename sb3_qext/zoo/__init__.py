"""The RL Zoo integration. docs/zoo.md describes it."""

from sb3_qext.zoo.registration import register

__all__ = ["register"]
