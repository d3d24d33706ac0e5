"""Q-learning for discrete actions: one learner, and four presets of it."""

from sb3_qext.dqn.learner import DiscreteLearner
from sb3_qext.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_qext.dqn.presets import C51, DoubleDQN, NoisyDQN, Rainbow

__all__ = ["C51", "CnnPolicy", "DiscreteLearner", "DoubleDQN", "MlpPolicy", "MultiInputPolicy", "NoisyDQN", "Rainbow"]
