"""CLearning."""

import copy
import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_qext.c_learning.distances import GoalDistanceCallback
from sb3_qext.c_learning.losses import Classification, Contrast, ContrastivePass, GoalPass, GoalSeeking, GoalSettings
from sb3_qext.c_learning.policies import CLASSIFIER_OPTIONS, CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_qext.core.arguments import FRACTION, POSITIVE, Range, Rules, option_names, own_arguments
from sb3_qext.core.normalization import shift_and_scale
from sb3_qext.learner.learner import Learner
from sb3_qext.learner.objective import MAIN_TERM, LossTerm
from sb3_qext.learner.policy import Observation, Policy
from sb3_qext.replay.goal_buffer import KINDS, GoalRelabelingBuffer
from sb3_qext.replay.goals import GoalLayout, stack_options
from sb3_qext.replay.sources import BatchSource, Needs

# The kinds of goal in a batch, by the type of critic. The rest is random.
_SHARES = {
    "contrastive": {"relabel_original": 0.3, "relabel_next": 0.4, "relabel_future": 0.3},
    "classifier": {"relabel_next": 0.5},
}
_FIRST_RATE, _LAST_RATE, _RATE_UPDATES = 1e-3, 2e-4, 50_000
# The env steps in which ε comes 63% of the way from 1 to its final value
_FADING_STEPS = 5_000


class CLearning(Learner):
    """
    Learns to reach goals by classifying future states against random ones. It uses no reward.

    Eysenbach et al. 2021, https://arxiv.org/abs/2011.08909
    """

    algorithm = "CLearning"
    action_space_types = (spaces.Box,)
    default_buffer_class = GoalRelabelingBuffer
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    settings_class = GoalSettings
    steps_per_update = 4
    preferred_policy_kwargs = {  # noqa: RUF012, since each model takes a copy
        "critic_type": "contrastive",
        "layer_norm": True,
        "goal_offsets": True,
        "action_rule": "sb3_qext.RoamingActions",
    }
    followed: ClassVar[dict[str, str]] = {"critic_target": "critic"}
    rules: ClassVar[Rules] = Learner.rules | {
        "gamma": Range(0, 1, open_high=True),
        "n_steps": Range(1, 1, whole=True),
        "max_ratio": POSITIVE,
        "exploration_final_eps": FRACTION,
    }

    policy: MlpPolicy
    replay_buffer: GoalRelabelingBuffer
    max_ratio: float
    exploration_final_eps: float

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int | None = None,
        batch_size: int = 256,
        tau: float = 0.02,
        gamma: float = 0.97,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[GoalRelabelingBuffer] | str | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        max_ratio: float = 1_000.0,
        exploration_final_eps: float = 0.2,
        batch_source: type[BatchSource] | str | None = None,
        compile_update: bool | str = "auto",
        mixed_precision: bool = False,
    ) -> None:
        """
        The arguments before ``max_ratio`` are those of SB3's ``SAC``, in the same units.

        :param policy: ``"MultiInputPolicy"`` for a goal Dict, ``"MlpPolicy"`` for a flat ``[state, goal]`` vector,
            ``"auto"`` to choose between them, or a policy class
        :param env: The env to learn from: a Gymnasium env or its id, a vector env, or an SB3 ``VecEnv``
        :param learning_rate: A number, or a function of the share of the run that remains, from 1 to 0. With ``None``
            it falls with the number of updates in the model's life.
        :param buffer_size: The number of steps that the replay buffer keeps, over all envs
        :param learning_starts: The number of env steps with random actions before the first update. With ``None``, a
            run starts with as many as the buffer lacks of 1,000.
        :param batch_size: The number of samples in each update
        :param tau: How far the target network moves towards the online one each time; 1 copies it
        :param gamma: The discount factor, below 1. A future state is about 1 / (1 - gamma) steps ahead.
        :param train_freq: How often to train, in steps of all envs together, or as a pair such as ``(1, "episode")``.
            ``None`` is 4.
        :param gradient_steps: The number of updates each time; -1 makes one for each env step that was collected.
            ``None`` is 1. If ``train_freq`` is ``None`` too, there is an update for every 4 env steps, however many
            envs there are.
        :param action_noise: One of SB3's ``ActionNoise`` objects, added to actions scaled to [-1, 1]
        :param replay_buffer_class: :class:`GoalRelabelingBuffer`, which is the default, a subclass, or its dotted path
        :param replay_buffer_kwargs: The arguments of :class:`GoalRelabelingBuffer`. ``relabel_next`` bootstraps,
            ``relabel_future`` is Monte Carlo, both together mix the two losses, and the rest of a batch is random.
        :param optimize_memory_usage: Whether to compress stored images, losslessly
        :param n_steps: Must be 1
        :param target_update_interval: The number of updates between moves of the target critics
        :param stats_window_size: The number of episodes in the logged means of return, length and success
        :param tensorboard_log: The folder for TensorBoard's logs, or ``None`` for no such logs
        :param policy_kwargs: The arguments of :class:`sb3_qext.c_learning.MlpPolicy`
        :param verbose: 0 prints nothing, and 1 prints the logs
        :param seed: Seeds the model's generators and the env
        :param device: ``"cpu"``, ``"cuda"`` or another torch device; ``"auto"`` takes CUDA if it is there
        :param _init_setup_model: Whether to build the networks now. Only ``load()`` turns it off.
        :param max_ratio: The clip on the bootstrapped ratio. A clip that binds lowers every earlier state's ratio.
        :param exploration_final_eps: The value to which ε, the share of random actions, falls from 1. With 0 only the
            actor's own noise explores.
        :param batch_source: A subclass of :class:`BatchSource` that makes the batches, or its dotted path
        :param compile_update: ``"auto"`` compiles the update if the run is long enough to repay it. ``True`` and
            ``False`` decide for it, and ``"cuda_graph"`` also replays it as a CUDA graph.
        :param mixed_precision: Whether updates do large products and convolutions in bfloat16, on hardware that has it.
            Weights, narrow layers, losses and acting stay in float32.
        """
        super().__init__(**own_arguments(locals()))

    def density_ratio(self, observation: Observation, action: np.ndarray) -> np.ndarray:
        """
        ``p(goal is a future state | state, action) / p(goal)``, if the actor heads for the goal after that action.

        :param observation: One observation or a batch, as ``predict`` takes it
        :param action: In the env's units, one for each observation
        """
        return self.policy.evaluate_actions(self.policy.density_ratio, observation, action)

    def _needs(self) -> Needs:
        return super()._needs()._replace(rewards=False)

    def _validate(self) -> None:
        super()._validate()
        if not issubclass(self.replay_buffer_class or object, GoalRelabelingBuffer):
            raise ValueError(f"CLearning needs a GoalRelabelingBuffer, but got {self.replay_buffer_class}.")

    def _preferred_policy_kwargs(self) -> dict[str, Any]:
        preferred = super()._preferred_policy_kwargs()
        if any(self.policy_kwargs.get(name) for name in CLASSIFIER_OPTIONS):
            preferred.pop("critic_type", None)
        return preferred

    def _make_policy(self) -> Policy:
        stack = {} if self._adapter is None else stack_options(self._adapter.stacks)
        given = {name: value for name, value in self.replay_buffer_kwargs.items() if name in option_names(GoalLayout)}
        if layout := (self.policy_kwargs.get("goal_layout") or {}) | stack | given:
            self.policy_kwargs["goal_layout"] = layout
        return super()._make_policy()

    @property
    def _is_contrastive(self) -> bool:
        return self.policy.critic_type == "contrastive"

    @property
    def pass_class(self) -> type[GoalPass]:  # type: ignore[override]
        return ContrastivePass if self._is_contrastive else GoalPass

    def _buffer_kwargs(self) -> dict[str, Any]:
        kwargs = self.policy.goals.options | super()._buffer_kwargs()
        has_shares = any(kwargs.get(f"relabel_{kind}") is not None for kind in KINDS)
        return kwargs if has_shares else kwargs | _SHARES[self.policy.critic_type]

    def _check_buffer(self, buffer: ReplayBuffer) -> None:
        super()._check_buffer(buffer)
        assert isinstance(buffer, GoalRelabelingBuffer)
        if buffer.shares["last"]:
            raise ValueError("relabel_last has no part in CLearning's loss, and must be 0.")
        counts = {kind: span.stop - span.start for kind, span in buffer.rows(self.batch_size).items()}
        has_random = counts["random"] + counts["next"] > 1 if self._is_contrastive else counts["random"]
        if not (has_random and counts["next"] + counts["future"]):
            raise ValueError(
                f"CLearning needs random goals and next or future ones in each batch, but batch_size={self.batch_size} "
                f"with these relabel_* shares gives {counts}."
            )

    def _setup_model(self) -> None:
        super()._setup_model()
        goals = self.policy.goals
        # One for the model's life, since a later learn() may go on with an episode.
        self._distances = GoalDistanceCallback(
            goals.state_dim, goals.options.get("goal_slice"), window=self._stats_window_size
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_distances"]

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        given = super()._init_callback(callback, progress_bar)
        if self._clock.offline:
            return given
        distances = copy.copy(self._distances)  # it shares the history, and only the copy points back at the model
        distances.init_callback(self)
        both = CallbackList([distances, given])
        both.model = self  # each has been initialised
        return both

    def _normalizing_env(self) -> None:
        """Batches stay raw, since the policy scales them itself."""

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        if final := self.exploration_final_eps:
            self.exploration_rate = final + (1 - final) * math.exp(-self._clock.env_steps / _FADING_STEPS)
        else:
            self.exploration_rate = 0.0
        if (statistics := self.normalization) is not None:
            self.policy.scaler.set_outer(shift_and_scale(statistics))

    def _automatic_learning_rate(self) -> float:
        return _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * math.exp(-self._n_updates / _RATE_UPDATES)

    def _loss_terms(self) -> dict[str, LossTerm]:
        return {MAIN_TERM: Contrast() if self._is_contrastive else Classification(), "actor_loss": GoalSeeking()}

    def _after_update(self) -> None:
        self._follow("critic_target", self._n_updates, self.target_update_interval, self.tau)
