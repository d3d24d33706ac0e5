"""Importing this registers MinAtar's games, which the Zoo's ``--gym-packages`` needs."""

from minatar.gym import register_envs

register_envs()
