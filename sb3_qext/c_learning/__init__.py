"""Reaching goals with no reward."""

from sb3_qext.c_learning.c_learning import CLearning
from sb3_qext.c_learning.distances import GoalDistanceCallback
from sb3_qext.c_learning.exploration import RoamingActions
from sb3_qext.c_learning.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["CLearning", "CnnPolicy", "GoalDistanceCallback", "MlpPolicy", "MultiInputPolicy", "RoamingActions"]
