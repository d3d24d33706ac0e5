"""The loop of ``learn()``: how a run starts, and its rollouts wherever no code of the user's watches them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.core.infos import ArrayInfos, ended_envs
from sb3_qext.learner import options
from sb3_qext.replay import access
from sb3_qext.vec_env import BadStepError

if TYPE_CHECKING:
    from sb3_qext.learner.learner import Learner

#: The env steps of ``learning_starts=None``
WARM_UP_STEPS = 1_000


def start_run(
    model: "Learner",
    total: int,
    callback: MaybeCallback,
    reset_num_timesteps: bool,
    tb_log_name: str,
    progress_bar: bool,
) -> tuple[int, BaseCallback]:
    """SB3's ``_setup_learn``. It also ends the stored episodes that break off, and sets the warm-up and the clock."""
    adapter, clock, buffer = model._current_adapter(), model._clock, model.replay_buffer
    assert buffer is not None
    if not buffer.size():
        access.check_memory(buffer)
    if clock.open_step:  # the env has moved on from the last stored observation
        model._last_obs, clock.open_step = None, 0
        clock.env_steps += model.n_envs
    if reset_num_timesteps or model._last_obs is None:
        access.cut_trajectories(buffer)
        model._forget_episodes()
    model.action_noise = options.noise_for_envs(model.action_noise, model.n_envs)
    try:
        # OffPolicyAlgorithm's version would edit the arrays of SB3's own buffer.
        total, callback = BaseAlgorithm._setup_learn(
            model, total, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        adapter.start(model._last_obs)
    except BadStepError as error:
        model._last_obs = None
        raise ValueError(f"{error} on reset, at step {model.num_timesteps}.") from None

    if "learning_starts" in model._still_chosen():  # a new run warms up only as far as the buffer needs it
        n_missing = min(WARM_UP_STEPS, buffer.buffer_size * model.n_envs) - buffer.size() * model.n_envs
        is_new_run = reset_num_timesteps or not model.num_timesteps
        model.learning_starts = model._chosen["learning_starts"] = max(n_missing, 0) if is_new_run else WARM_UP_STEPS
    n_steps = total - max(model.num_timesteps, model.learning_starts)
    model._begin(callback, n_steps / model._steps_per_update() if model.gradient_steps else 0)
    if reset_num_timesteps:
        clock.progress = 0.0
    model._update_current_progress_remaining(model.num_timesteps, max(total, 1))
    model._follow_schedules()
    if model.num_timesteps:  # a run that resumes without its buffer refills it first
        missing_rows = min(model.learning_starts // model.n_envs, buffer.buffer_size) - buffer.size()
        model._loop.refilled_at = min(model.num_timesteps + missing_rows * model.n_envs, total)
    return total, callback


def collect_unwatched(
    self: "Learner",
    env: VecEnv,
    callback: BaseCallback | None,
    train_freq: TrainFreq,
    replay_buffer: ReplayBuffer,
    action_noise: ActionNoise | None,
    learning_starts: int,
    log_interval: int | None,
    step: Callable[[np.ndarray], tuple[Any, np.ndarray, np.ndarray, Any]],
) -> RolloutReturn:
    """
    SB3's ``collect_rollouts`` with no Python for each env. Its variables keep their names, which SB3's callbacks read.

    :param step: ``env.step``, or a method like it that gives :class:`ArrayInfos`
    """
    self.policy.set_training_mode(False)
    n_envs, counts_steps = env.num_envs, train_freq.unit is TrainFrequencyUnit.STEP
    num_collected_steps = num_collected_episodes = 0
    if callback is not None:
        callback.on_rollout_start()
    while (num_collected_steps if counts_steps else num_collected_episodes) < train_freq.frequency:
        actions, buffer_actions = self._sample_action(learning_starts, action_noise, n_envs)
        new_obs, rewards, dones, infos = step(actions)
        self.num_timesteps += n_envs
        num_collected_steps += 1
        if callback is not None:
            callback.update_locals(locals())
            if not callback.on_step():
                return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training=False)

        if isinstance(infos, ArrayInfos):
            self.ep_info_buffer.extend(infos.episodes)  # type: ignore[union-attr]
            self.ep_success_buffer.extend(infos.successes)  # type: ignore[union-attr]
        else:
            self._update_info_buffer(infos, dones)
        self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._on_step()

        if ended := ended_envs(dones):
            num_collected_episodes += len(ended)
            if action_noise is not None:
                action_noise.reset(**{"indices": ended} if n_envs > 1 else {})
            _count_episodes(self, len(ended), log_interval)
    if callback is not None:
        callback.on_rollout_end()
    return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, True)


def _count_episodes(model: "Learner", n_ended: int, log_interval: int | None) -> None:
    """Each log sees the count of the episode at which it is due. Where nothing is written, one stands for all."""
    before = model._episode_num
    if log_interval is not None:
        due = range(before - before % log_interval + log_interval, before + n_ended + 1, log_interval)
        for number in due[:1] if model._loop.logs_nothing else due:
            model._episode_num = number
            model.dump_logs()
    model._episode_num = before + n_ended
