"""The Q-learning that Stable-Baselines3 lacks."""

from importlib.metadata import version

from sb3_qext import envs
from sb3_qext.c_learning import CLearning, GoalDistanceCallback, RoamingActions
from sb3_qext.compile import EagerFallbackWarning
from sb3_qext.core.actions import BoxActions, DiscreteActions
from sb3_qext.core.purity import pure
from sb3_qext.datasets import Dataset
from sb3_qext.dqn import C51, DQN, DoubleDQN, NoisyDQN, Rainbow
from sb3_qext.dqn.choices import JointChoices, SeparateChoices
from sb3_qext.dqn.novelty import NovelActions
from sb3_qext.learner.action_rule import ActionRule, HeldActions
from sb3_qext.learner.memory.source import SequenceSource
from sb3_qext.learner.objective import Losses, LossTerm
from sb3_qext.learner.q.diagnosis import LearningWarning
from sb3_qext.learner.q.target_rules import TargetRule
from sb3_qext.learner.q.td import QPass
from sb3_qext.nn.cells import Cell
from sb3_qext.nn.encoders import DataEfficientEncoder, DictEncoder, ImpalaEncoder, NatureEncoder, SmallEncoder
from sb3_qext.nn.heads import Head, Returns
from sb3_qext.offline import CoverageWarning, OfflineEvalCallback, ReturnEstimate, estimate_return, record_dataset
from sb3_qext.qtopt import PCL, QTOpt
from sb3_qext.qtopt.proposal import JitteredActions
from sb3_qext.replay.batch import Batch
from sb3_qext.replay.buffer import StepBuffer
from sb3_qext.replay.goal_buffer import GoalRelabelingBuffer
from sb3_qext.replay.sources import BatchSource, StoreSource
from sb3_qext.vec_env import FinalActionMask, FlatDictObservation, as_vec_env

__version__ = version("sb3-qext")

__all__ = [
    "C51",
    "DQN",
    "PCL",
    "ActionRule",
    "Batch",
    "BatchSource",
    "BoxActions",
    "CLearning",
    "Cell",
    "CoverageWarning",
    "DataEfficientEncoder",
    "Dataset",
    "DictEncoder",
    "DiscreteActions",
    "DoubleDQN",
    "EagerFallbackWarning",
    "FinalActionMask",
    "FlatDictObservation",
    "GoalDistanceCallback",
    "GoalRelabelingBuffer",
    "Head",
    "HeldActions",
    "ImpalaEncoder",
    "JitteredActions",
    "JointChoices",
    "LearningWarning",
    "LossTerm",
    "Losses",
    "NatureEncoder",
    "NoisyDQN",
    "NovelActions",
    "OfflineEvalCallback",
    "QPass",
    "QTOpt",
    "Rainbow",
    "ReturnEstimate",
    "Returns",
    "RoamingActions",
    "SeparateChoices",
    "SequenceSource",
    "SmallEncoder",
    "StepBuffer",
    "StoreSource",
    "TargetRule",
    "as_vec_env",
    "envs",
    "estimate_return",
    "pure",
    "record_dataset",
]
