"""The base of every agent. It wires the parts of this folder into SB3's off-policy loop."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_qext.compile import FlushedDenormals
from sb3_qext.compile.optimizer import GuardedStep
from sb3_qext.core.actions import check_action_space
from sb3_qext.core.arguments import (
    COUNT,
    COUNT_OR_ZERO,
    FLAG,
    FRACTION,
    Choice,
    Range,
    Rules,
    Steps,
    option_names,
    resolve,
)
from sb3_qext.core.files import PathOrFile
from sb3_qext.core.generators import Generators
from sb3_qext.core.infos import ArrayInfos, Infos
from sb3_qext.core.normalization import Statistics, read_statistics
from sb3_qext.core.observations import Arrays, keyed
from sb3_qext.core.purity import is_library_code, is_pure, overrides
from sb3_qext.datasets import env_or_stand_in, fill_buffer, with_inferred_space
from sb3_qext.learner import options, persistence
from sb3_qext.learner.acting import ask_users_predict
from sb3_qext.learner.clock import Clock
from sb3_qext.learner.execution import Execution
from sb3_qext.learner.export import check_export_follows, export_onnx
from sb3_qext.learner.loops import online
from sb3_qext.learner.loops.collector import Collector
from sb3_qext.learner.loops.loop import Loop, unless_empty
from sb3_qext.learner.loops.offline import run_offline
from sb3_qext.learner.memory.state import Choose
from sb3_qext.learner.metrics import record_settings
from sb3_qext.learner.objective import LossTerm, Objective, Settings, TrainingPass, settings_reader
from sb3_qext.learner.policy import Observation, Policy
from sb3_qext.learner.target_network import TargetNetwork
from sb3_qext.learner.update import Update
from sb3_qext.replay import access
from sb3_qext.replay.batch import Batch
from sb3_qext.replay.buffer import StepBuffer
from sb3_qext.replay.sources import BatchSource, Needs, default_source
from sb3_qext.vec_env import BadStepError, EnvAdapter, as_vec_env, with_statistics
from sb3_qext.vec_env.backlog import Row

# In updates
_REVIEW_INTERVAL = 50
_DIVERGENCE_CHECK_INTERVAL = 1_000


class _AutomaticRate(ConstantSchedule):
    """The ``lr_schedule`` of ``learning_rate=None``. It ignores the run's progress, and the learner sets its value."""


class Learner(OffPolicyAlgorithm):
    """
    A family of agents supplies its policies, its settings and its loss terms.

    Each argument of a family's constructor becomes the attribute of the same name. ``load()`` overwrites attributes
    and then calls :meth:`_setup_model`, so that is where they are checked and where all else is derived from them.
    """

    #: The name that saved files carry
    algorithm: ClassVar[str]
    action_space_types: ClassVar[tuple[type[spaces.Space], ...]]
    default_buffer_class: ClassVar[type[StepBuffer]] = StepBuffer
    #: A user's ``policy_kwargs`` merge over these, key by key
    default_policy_kwargs: ClassVar[dict[str, Any]] = {}
    #: More of them, which hold only where the policy takes them and the user's other arguments allow them
    preferred_policy_kwargs: dict[str, Any] = {}  # noqa: RUF012, since a model empties its own once it has used them
    #: The env steps between updates, over all envs, if neither ``train_freq`` nor ``gradient_steps`` is given
    steps_per_update: ClassVar[int] = 1
    settings_class: ClassVar[type[Settings]] = Settings
    pass_class: ClassVar[type[TrainingPass]]
    #: For each target network of the policy, the network that it follows
    followed: ClassVar[dict[str, str]]
    rules: ClassVar[Rules] = {
        "buffer_size": COUNT,
        "learning_starts": Steps(0),
        "batch_size": COUNT,
        "tau": FRACTION,
        "gamma": FRACTION,
        "gradient_steps": Range(-1, whole=True),
        "n_steps": COUNT,
        "target_update_interval": Steps(1),
        "optimize_memory_usage": FLAG,
        "mixed_precision": FLAG,
        "compile_update": Choice(("auto", True, False, "cuda_graph")),
    }

    policy: Policy
    compile_update: bool | str
    mixed_precision: bool
    target_update_interval: int
    batch_source: type[BatchSource] | str | None
    max_grad_norm: float = np.inf

    # Building

    def __init__(
        self,
        policy: str | type[Policy],
        env: GymEnv | str | None,
        *,
        stats_window_size: int,
        device: Any,
        _init_setup_model: bool,
        **arguments: Any,
    ) -> None:
        dataset = None
        if env is not None:
            env, dataset = env_or_stand_in(env, arguments["verbose"])
            if isinstance(env.action_space, spaces.Box) and not env.action_space.is_bounded():  # SB3 would only assert
                check_action_space(env.action_space, self.action_space_types, type(self).__name__)
        elif _init_setup_model:
            raise ValueError(
                f"{type(self).__name__} needs an env, the id of one or a dataset, to learn its spaces from."
            )
        super().__init__(
            options.read_policy(policy, self.policy_aliases, getattr(env, "observation_space", None)),
            env,  # type: ignore[arg-type]
            arguments["learning_rate"],
            stats_window_size=COUNT.check("stats_window_size", stats_window_size),
            verbose=arguments["verbose"],
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        vars(self).update(arguments)
        #: The arguments that were given as ``None``, with the values that have been chosen for them
        self._chosen: dict[str, Any] = {}
        self.exploration_rate = 0.0
        self._clock = Clock()
        # What the model must know of its env when it has none
        self._masked, self._transposed = False, list[str]()
        self._statistics: Statistics | None = None
        if _init_setup_model:
            self._setup_model()
            access.check_memory(self.replay_buffer)
            if dataset is not None:
                self.load_dataset(dataset)

    def _validate(self) -> None:
        """Check the arguments, and bring each into its one form."""
        self._chosen = self._choose_arguments()
        vars(self).update(self._chosen)
        options.validate(self)
        # This is decided once, so that a saved network is built the same way again.
        self.policy_kwargs, self.preferred_policy_kwargs = self._preferred_policy_kwargs() | self.policy_kwargs, {}
        access.check_buffer_options(
            self.replay_buffer_class, self.replay_buffer_kwargs, self._needs(), type(self).__name__
        )

    def _choose_arguments(self) -> dict[str, Any]:
        """Values for the arguments that are ``None``, and that follow from the env."""
        pace = options.choose_pace(self.train_freq, self.gradient_steps, self.n_envs, self.steps_per_update)
        return pace | ({"learning_starts": online.WARM_UP_STEPS} if self.learning_starts is None else {})

    def _still_chosen(self) -> list[str]:
        """Those of them that the user has not changed since. The two that set the pace count as one."""
        changed = {name for name, value in self._chosen.items() if getattr(self, name) != value}
        changed |= {"train_freq", "gradient_steps"} if changed & {"train_freq", "gradient_steps"} else set()
        return [name for name in self._chosen if name not in changed]

    def _preferred_policy_kwargs(self) -> dict[str, Any]:
        taken = option_names(self.policy_class) if isinstance(self.policy_class, type) else []
        return {name: value for name, value in self.preferred_policy_kwargs.items() if name in taken}

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate is None:
            self.lr_schedule = _AutomaticRate(self._automatic_learning_rate())
        else:
            super()._setup_lr_schedule()

    def _automatic_learning_rate(self) -> float:
        raise ValueError(f"{type(self).__name__} needs a number or a schedule as its learning_rate, but got None.")

    def _setup_model(self) -> None:
        self._validate()
        self._setup_lr_schedule()
        self._adapter = None if self.env is None else EnvAdapter(self.env)
        self._seed_surroundings(self.seed)
        self._generators = Generators(self.seed, self.device)
        with self._generators.as_global():
            self.policy = self._make_policy().to(self.device)
        self.policy.generators = self._generators
        self._targets = {target: TargetNetwork(source, target) for target, source in self.followed.items()}
        self._execution, self._loop = Execution(self._generators), Loop()
        self._bind_networks()
        self._attach_env()

    def _make_policy(self) -> Policy:
        family = self.policy_aliases["MlpPolicy"]
        if not (isinstance(self.policy_class, type) and issubclass(self.policy_class, family)):
            raise ValueError(f"policy must be a name, or a subclass of {family}, but got {self.policy_class}.")
        options.check_policy_kwargs(self.policy_class, self.policy_kwargs)
        return self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs)  # type: ignore[return-value]

    def _bind_networks(self) -> None:
        """Find the policy's tensors and modules again, which the user may have replaced."""
        self.policy.forget_modes()
        for target in self._targets.values():
            target.bind(self.policy)

    def _follow(self, target: str, now: float, period: float, tau: float, version: int = 0) -> None:
        """Move a target network, if that is due."""
        self._targets[target].follow(now, period, tau, version, self.policy if self._loop.runs_users_code else None)

    def set_random_seed(self, seed: int | None = None) -> None:
        """
        Seed the model's own generators, and like SB3 the env and the global ones.

        :param seed: With ``None``, the model's generators go on as they are
        """
        self._seed_surroundings(seed)
        if seed is not None:
            self._generators.restore(Generators(seed, self.device).state())

    def _seed_surroundings(self, seed: int | None) -> None:
        if seed is not None:
            set_random_seed(seed, using_cuda=self.device.type == "cuda")
            self.action_space.seed(seed)
        if self._adapter is not None:
            self._adapter.seed(seed)

    # The env and the buffer

    @property
    def normalization(self) -> Statistics | None:
        """The statistics of the env's ``VecNormalize``, or else those that the model was trained with."""
        return read_statistics(self._vec_normalize_env) or self._statistics

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """
        Change the env. A model that was trained under ``VecNormalize`` keeps its statistics, even for a raw env.

        :param env: Any env that the constructor takes, with the same spaces and number of envs
        :param force_reset: Whether the next ``learn()`` resets the env in any case
        """
        self._statistics = self.normalization
        before = dict(vars(self))
        try:
            env = with_inferred_space(self._wrap_env(env, self.verbose), self.observation_space)
            super().set_env(with_statistics(env, self._statistics), force_reset)
            self._adapter = EnvAdapter(self.env)  # type: ignore[arg-type]
            self._attach_env()
        except ValueError:
            vars(self).update(before)  # a refused env must not stay half attached
            raise

    def _current_adapter(self) -> EnvAdapter:
        if self.env is None:
            raise ValueError("learn() needs an env. Pass one to load() or set_env(), or use learn_offline().")
        if self._adapter is None or self._adapter.env is not self.env:  # it was assigned, which SB3 allows
            self.set_env(self.env, force_reset=False)
        assert self._adapter is not None
        return self._adapter

    def _attach_env(self) -> None:
        """Fit the buffer and the policy to the env. Either may be new, so no stored trajectory goes on."""
        if (adapter := self._adapter) is not None:
            self._masked, self._transposed = adapter.masked, adapter.transposed
        stacks = {} if adapter is None else adapter.stacks
        if self.replay_buffer is None:
            with self._generators.as_numpy_global():
                self.replay_buffer = access.make_buffer(
                    self.replay_buffer_class,
                    self.buffer_size,
                    self.observation_space,
                    self.policy.actions.space,
                    device=self.device,
                    n_envs=self.n_envs,
                    optimize_memory_usage=self.optimize_memory_usage,
                    gamma=self.gamma,
                    n_steps=self.n_steps or 1,
                    env=self.env,
                    stacks=stacks,
                    kwargs=self._buffer_kwargs(),
                )
        if (buffer := self.replay_buffer) is not None:
            self._check_buffer(buffer)
            mask_size = self.policy.mask_size if self._masked else 0
            access.attach_buffer(buffer, self.env, stacks, mask_size, self.replay_buffer_kwargs)
        self.policy.needs_masks = self._masked
        self._execution.forget()
        self._forget_episodes()

    def _forget_episodes(self) -> None:
        """Wherever the stored episodes break off, a recurrent policy starts anew too."""
        self._collector = Collector(self.policy, self.n_envs, self._generators)

    def _needs(self) -> Needs:
        """What every batch must hold."""
        return Needs(self.batch_size, masks=self._masked)

    def _buffer_kwargs(self) -> dict[str, Any]:
        return self.replay_buffer_kwargs

    def _check_buffer(self, buffer: ReplayBuffer) -> None:
        """Refuse a buffer that this model cannot train from."""
        access.check_buffer(buffer, self._needs())

    def load_dataset(self, dataset: Any, progress_bar: bool | None = None) -> None:
        """
        Add logged steps to the replay buffer. If one is refused, the buffer stays as it was.

        :param dataset: A :class:`Dataset`, or any source that it takes: arrays, a DataFrame, a path, Minari or episodes
        :param progress_bar: Whether to show one. With ``None``, a terminal shows it after a second.
        """
        if self.replay_buffer is None:
            raise ValueError(f"{self.replay_buffer_class} needs an env before it can be filled. Call set_env().")
        fill_buffer(self.replay_buffer, dataset, self.policy, self._vec_normalize_env, progress_bar)
        self._forget_episodes()

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Collect steps and train, as SB3's agents do. On SIGTERM it returns early, so that the program can save.

        :param total_timesteps: The number of env steps, over all envs
        :param callback: One of SB3's callbacks, a list of them, or a function
        :param log_interval: The number of episodes between logs, or ``None`` for none
        :param tb_log_name: The name of the run in TensorBoard; by default the algorithm's
        :param reset_num_timesteps: ``False`` continues the count and the schedules of the last call
        :param progress_bar: Whether to show a progress bar
        """
        name = tb_log_name or self.algorithm
        log_interval = None if log_interval is None else COUNT.check("log_interval", log_interval)
        with self._loop.running(), self._current_adapter().watching():
            try:
                super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)  # type: ignore[arg-type]
            except BadStepError as error:
                raise ValueError(f"{error} at step {self._clock.open_step}. The step was not stored.") from None
        self._end()
        return self

    def learn_offline(
        self,
        gradient_steps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1_000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train on the replay buffer without stepping an env.

        Each update is one step for callbacks, logs and schedules, so SB3's ``EvalCallback`` and
        ``CheckpointCallback`` count updates. Settings in env steps, such as ``target_update_interval``,
        last as many updates as they would online. ``num_timesteps`` is afterwards what it was before.

        :param gradient_steps: The number of updates
        :param callback: As in :meth:`learn`
        :param log_interval: The number of updates between logs
        :param tb_log_name: As in :meth:`learn`
        :param reset_num_timesteps: ``False`` continues the count and the schedules of the last call
        :param progress_bar: Whether to show a progress bar
        """
        gradient_steps = COUNT_OR_ZERO.check("gradient_steps", gradient_steps)
        interval = None if log_interval is None else COUNT.check("log_interval", log_interval)
        if self.replay_buffer is None or not self.replay_buffer.size():
            raise ValueError("The replay buffer is empty. Call load_dataset() or load_replay_buffer() first.")
        run_offline(self, gradient_steps, callback, interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    def _switch_runs(self) -> None:
        """Between online and offline learning, which share SB3's counters."""
        self.num_timesteps, self._total_timesteps = self._clock.switch(self.num_timesteps, self._total_timesteps)  # type: ignore[assignment]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        total: Any = Steps(0).check("total_timesteps", total_timesteps)
        return online.start_run(self, total, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _begin(self, callback: BaseCallback, n_updates: float) -> None:
        """Prepare for a loop of about so many updates. Since the last one, the user may have changed anything."""
        self._loop.attach(callback, self, needs_masks=self._masked and not self._has_own_predict())
        self._bind_networks()
        self._plan(n_updates)
        record_settings(self.logger, self)
        self._execution.check_actor()
        if self._execution.mode == "eager":
            self._execution.forget()

    def _end(self) -> None:
        """Runs after a loop that has raised no error."""
        self._record_training(diagnostics=True)

    def _plan(self, n_updates: float) -> None:
        n_weights = sum(each.numel() for each in self.policy.parameters() if each.requires_grad)
        # Compiled code has one rate for all parameters, which only lr_schedule sets.
        may_compile = not self._sets_own_rate() and (self.policy.compiles or self.compile_update != "auto")
        work = n_weights * self.batch_size * self.policy.sequence_length
        self._execution.plan(may_compile and self.compile_update, n_updates, work, self.verbose > 0, self._loop.signals)

    def _steps_per_update(self) -> float:
        return options.steps_per_update(self.train_freq, self.gradient_steps, self.n_envs)

    # One env step. A rollout calls _sample_action, _store_transition and _on_step in turn.

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        # Where the user's code may look on, SB3's own method runs, with its local variables and its infos.
        loop, arguments = self._loop, (train_freq, replay_buffer, action_noise, learning_starts, log_interval)
        if not loop.is_watched:
            step = self._adapter.stepper(needs_dicts=not access.takes_arrays(replay_buffer))  # type: ignore[union-attr]
            return online.collect_unwatched(self, env, unless_empty(callback), *arguments, step)
        if loop.is_running:
            return super().collect_rollouts(env, callback, *arguments)
        with self._current_adapter().watching():  # for a loop that the user has written
            return super().collect_rollouts(env, callback, *arguments)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        self._clock.open_step = self.num_timesteps + n_envs
        policy, loop, legal = self.policy, self._loop, self._adapter.legal  # type: ignore[union-attr]
        if loop.uses_predict is None:  # not sooner, since a callback may replace it as training starts
            loop.uses_predict = self._has_own_predict()
        if loop.runs_users_code:
            self._execution.check_actor()
        best: Choose = functools.partial(self._execution.act, policy)
        epsilon: float | None = 1.0 if loop.is_blind and not self._n_updates else self.exploration_rate
        warms_up = self.num_timesteps < learning_starts
        if loop.uses_predict and not warms_up:
            best, epsilon = functools.partial(ask_users_predict, self.predict, policy, deterministic=False), None
        last: Any = self._last_obs
        actions = self._collector.choose(
            policy,
            best,
            keyed(last) | legal,
            warms_up,
            epsilon,
            self._last_episode_starts,
            action_noise,
            self.n_steps is None,
        )
        return policy.actions.to_env(actions), actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos | ArrayInfos,
    ) -> None:
        adapter: Any = self._adapter
        step = adapter.read_step(self._last_obs, self._last_original_obs, new_obs, reward, dones, infos)
        row = self._collector.store(replay_buffer, adapter, step, buffer_action, dones, infos)
        self._note_step(buffer_action, reward, dones, infos, row)
        normalizer, self._last_episode_starts, self._clock.open_step = self._vec_normalize_env, dones, 0
        self._last_obs, self._last_original_obs = new_obs, new_obs if normalizer is None else normalizer.old_obs

    def _note_step(
        self, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: Infos | ArrayInfos, row: Row | None
    ) -> None:
        """
        Runs after each env step, while ``_last_obs`` is still the state before it.

        :param row: The raw steps that were stored, which are older ones if some envs spend a step on each reset
        """

    def _on_step(self) -> None:
        self._clock.open_step = 0
        self._advance(self.n_envs)

    def _advance(self, env_steps: float) -> None:
        self._clock.env_steps += env_steps
        self._follow_schedules()
        self._loop.signals.check()

    def _follow_schedules(self) -> None:
        """Runs after each step, online and offline."""
        clock = self._clock
        if (progress := 1 - self._current_progress_remaining) > clock.progress:
            clock.progress = progress

    # Updates

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """
        Run updates on the replay buffer.

        :param gradient_steps: The number of updates
        :param batch_size: The number of samples in each; by default the model's
        """
        loop = self._loop
        if not loop.is_running:
            self._plan(gradient_steps)
        if not (gradient_steps := loop.updates_to_make(gradient_steps, self.num_timesteps)):
            return
        execution, update = self._execution, self._current_update(batch_size or self.batch_size)
        rate = self._apply_learning_rate(update.step)
        update.source.refresh(self.gamma, self._importance_exponent())
        update.objective.set_numbers(self._numbers())
        with FlushedDenormals():
            for _ in range(gradient_steps):
                if self._n_updates % _REVIEW_INTERVAL == 0:
                    self._review(update.source)
                execution.run_update()
                self._n_updates += 1
                self._after_update()
                if self._n_updates % _DIVERGENCE_CHECK_INTERVAL == 0:
                    update.step.raise_if_diverged()
                    self._check_health()
                self._loop.signals.check()
        if hasattr(self, "_logger"):
            execution.metrics.offer(self._logger, rate, self._n_updates)
        if not loop.is_running:
            update.step.raise_if_diverged()

    def _apply_learning_rate(self, step: GuardedStep) -> float:
        """Give the optimiser the rate that is due, and return it."""
        if isinstance(self.lr_schedule, _AutomaticRate):
            self.lr_schedule.val = self._automatic_learning_rate()
        if self._sets_own_rate():
            self._update_learning_rate(step.optimizer)
            return step.optimizer.param_groups[0]["lr"]
        rate = self.lr_schedule(max(self._current_progress_remaining, 0.0))  # a rollout may overshoot the run's end
        step.set_learning_rate(rate)
        return rate

    def _sets_own_rate(self) -> bool:
        return overrides(self, BaseAlgorithm, "_update_learning_rate")

    def extra_losses(self, batch: Batch) -> dict[str, th.Tensor]:
        """
        Override this to add scalar terms to the loss. Each is logged as ``train/<name>``.

        It makes training run eagerly, unless it is declared ``@sb3_qext.pure``. A :class:`LossTerm` can also use the
        forward pass, the target and layers of its own.

        :param batch: The :class:`Batch` of this update
        """
        return {}

    @property
    def is_compiled(self) -> bool:
        """Whether the update has been compiled."""
        return self._execution.is_compiled

    def _loss_terms(self) -> dict[str, LossTerm]:
        """The family's own terms, by the names under which they are logged."""
        raise NotImplementedError

    def _numbers(self) -> dict[str, float]:
        """What the terms read that changes during training."""
        return {}

    def _importance_exponent(self) -> float:
        return 1.0

    def _review(self, source: BatchSource) -> None:
        """Runs on the host before the first update, and now and then after it."""

    def _after_update(self) -> None:
        """Runs on the host after each update."""

    def _check_health(self) -> None:
        """Runs on the host after every thousand updates, to warn of a run that goes wrong."""

    def _current_update(self, batch_size: int) -> Update:
        policy, execution = self.policy, self._execution
        if self.replay_buffer is None:
            raise ValueError("There is no replay buffer to train from, since the model has no env.")
        policy.set_training_mode(False)
        settings = settings_reader(self.settings_class)(self)  # type: ignore[arg-type]
        extra_losses = getattr(self.extra_losses, "__func__", self.extra_losses)
        inputs = (
            settings,
            self._clock.offline and self.n_steps is None,
            batch_size,
            extra_losses,
            policy,
            policy.optimizer,
            self.replay_buffer,
        )
        if not execution.is_current(inputs, self._loop.policy_may_have_changed(self._n_updates)):
            self._execution.raise_if_diverged()
            self._bind_networks()
            source, objective = self._new_source(batch_size, self._normalizing_env()), self._new_objective()
            step = GuardedStep(policy.optimizer, self.device, self._n_updates)
            update = Update(source, objective, step, execution.metrics)
            code = [extra_losses, *objective.settings.code(), *([source] if source.in_update else [])]
            execution.install(update, inputs, [*policy.users_code(), *(c for c in code if not is_library_code(c))])
        assert execution.update is not None
        return execution.update

    def _new_objective(self) -> Objective:
        model = weakref.proxy(self)  # no part may keep a dropped model alive
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(self.settings_class)}
        settings = self.settings_class(**self._resolve_settings(given))
        terms, numbers = self._loss_terms(), self._numbers()
        return Objective(self.policy, settings, self.pass_class, terms, numbers, lambda rows: model.extra_losses(rows))

    def _resolve_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Replace each name among the settings by the class or function that it stands for."""
        return given

    def _new_source(self, batch_size: int, normalizer: VecNormalize | None) -> BatchSource:
        assert self.replay_buffer is not None
        self._check_buffer(self.replay_buffer)
        needs = self._needs()._replace(batch_size=batch_size)
        source = self._source_class(self.replay_buffer)(self.replay_buffer, needs, normalizer, self._generators)
        if not is_pure(source):  # it draws on the host then, and the rest of the update is still compiled
            source.in_update = False
        return source

    def _source_class(self, buffer: ReplayBuffer) -> Callable[..., BatchSource]:
        return resolve("batch_source", self.batch_source) or default_source(buffer)

    def _normalizing_env(self) -> VecNormalize | None:
        """The env whose statistics apply to batches."""
        if self.env is None and self._statistics is not None:
            raise ValueError("This model was trained under VecNormalize. Give load() an env to train further.")
        return self._vec_normalize_env

    # Logs

    def dump_logs(self) -> None:
        if self._loop.logs_nothing:
            self._execution.raise_if_diverged()
            self._logger.dump(self.num_timesteps)
            return
        self._record_rollout()
        self._record_training(diagnostics=bool(self.logger.output_formats))
        super().dump_logs()

    def _record_rollout(self) -> None:
        """Log what a family knows of its episodes, besides SB3's means."""

    def _record_training(self, diagnostics: bool) -> None:
        execution = self._execution
        execution.raise_if_diverged()
        if diagnostics and execution.update is not None and execution.metrics.has_news_for_diagnostics():
            pictures = execution.metrics.record_histograms(self.logger, execution.update.histograms, self._n_updates)
            with th.no_grad():
                self._record_diagnostics(pictures)

    def _record_diagnostics(self, pictures: bool) -> None:
        """Log what costs a pass through the network, and with ``pictures`` what only TensorBoard shows."""

    # Predicting

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        An action in the env's units, for one observation or a batch.

        :param observation: As the env gives it; under ``VecNormalize``, as that gives it
        :param state: For a recurrent policy, what the last call returned, or ``None`` at first. Other policies return
            it as it is.
        :param episode_start: For a recurrent policy, whether each env's episode has just begun, which clears its state
        :param deterministic: Whether to leave out the network's noise and the random actions of ``exploration_rate``
        :param action_masks: True for each legal action. A model whose env has masks needs them.
        """
        policy = self.policy

        def best(arrays: Arrays) -> np.ndarray:
            if policy.has_own_predict:
                named = {"state": state, "episode_start": episode_start, "deterministic": deterministic}
                return ask_users_predict(policy.predict, policy, arrays, **named)
            if deterministic:
                return self._execution.predict(policy, arrays, self.compile_update)
            return policy.choose(arrays, False)

        exploration = None if deterministic else (self.exploration_rate, self._generators.prediction)
        return policy.answer(observation, state, episode_start, action_masks, best, exploration)

    def _has_own_predict(self) -> bool:
        return overrides(self, Learner, "predict") or self.policy.has_own_predict

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """
        Write one ONNX file from the env's raw observations to the deterministic action in the env's units.

        :param path: The file to write
        """
        if self._has_own_predict():
            check_export_follows(self.predict, self.policy)
        export_onnx(self.policy, path, self.normalization, self._transposed, self._masked)

    # Files and copies

    def _excluded_save_params(self) -> list[str]:
        """The parts are saved by :meth:`_state_of_parts`, or built again."""
        return [*super()._excluded_save_params(), *persistence.PARTS]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _state_of_parts(self) -> dict[str, Any]:
        return persistence.state_of_parts(self)

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """
        Save all that training needs but the buffer. An older file at ``path`` stays until the new one is whole.

        :param path: A path or an open file
        :param exclude: Further attributes to leave out
        :param include: Attributes to save that are usually left out
        """
        persistence.write_model(path, persistence.capture(self, self._state_of_parts(), exclude, include))
        self._execution.raise_if_diverged()  # after saving, since the weights are still the last sound ones

    @classmethod
    def load(
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Open a saved model. Its file holds pickles, so it must come from someone you trust.

        :param path: A path or an open file
        :param env: To train on. If the model was trained under ``VecNormalize``, a raw env is wrapped in one.
        :param device: Where the model is to run
        :param custom_objects: By attribute, values to take in place of saved ones, which are then not unpickled
        :param print_system_info: Whether to print this system's versions and the saved ones
        :param force_reset: Whether the next ``learn()`` resets the env in any case
        :param kwargs: Arguments to change. With ``seed``, the generators start anew; otherwise they continue.
        """
        saved = persistence.read_model(path, device, custom_objects, print_system_info, accept=cls._accept)
        policy, policy_kwargs = kwargs.pop("policy", None), kwargs.pop("policy_kwargs", None) or {}
        if env is not None:
            env = with_inferred_space(env, saved.state["observation_space"], saved.state.get("verbose", 0))
        model = persistence.construct(cls, saved.state, env, device, force_reset, kwargs)
        model._restore(saved, continue_generators=kwargs.get("seed") is None)
        persistence.check_same_network(model, policy, policy_kwargs)
        return model

    @classmethod
    def _accept(cls, saved: persistence.SavedModel) -> persistence.SavedModel:
        """The content of a file, as that of a model of this class."""
        return persistence.check_algorithm(saved, cls.algorithm)

    def _restore(self, saved: persistence.SavedModel, continue_generators: bool) -> None:
        """Build a model whose attributes have been loaded, and give its parts their state."""
        persistence.restore(self, saved, continue_generators)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """
        Take over weights, and the state of their optimiser.

        :param load_path_or_dict: A model's file, or what ``get_parameters()`` returns
        :param exact_match: Whether every weight must be there. Without it, at least one must.
        :param device: Where a file's tensors are put first
        """
        given = self._adopt_parameters(persistence.read_parameters(load_path_or_dict, self.policy, device))
        persistence.check_some_match(given, self.policy)
        super().set_parameters(given, exact_match, device)
        self._bind_networks()

    def _adopt_parameters(self, given: dict[str, Any]) -> dict[str, Any]:
        """Another library's state dicts, as ours."""
        return given

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """
        Save the filled part of the buffer. An older file at ``path`` stays until the new one is whole.

        :param path: A path or an open file
        """
        persistence.write_buffer(self, path, self._clock.online_steps(self.num_timesteps))

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """
        Replace the buffer with a saved one. Its file is a pickle, so it must come from someone you trust.

        :param path: A path or an open file
        :param truncate_last_traj: Has no effect. An unfinished episode always ends there, as a truncation.
        """
        self.replay_buffer = persistence.read_buffer(self, path, self._clock.online_steps(self.num_timesteps))
        self._attach_env()

    def __getstate__(self) -> dict[str, Any]:
        return persistence.copied_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        persistence.restore_copy(self, state)
