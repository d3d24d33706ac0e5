"""SB3's ``collect_rollouts`` for a run that no code of the user's watches, with no Python for each env."""

from typing import TYPE_CHECKING, Any

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.core.infos import ArrayInfos

if TYPE_CHECKING:
    from sb3_qext.learner.learner import Learner


def collect_unwatched(
    self: "Learner",
    env: VecEnv,
    callback: BaseCallback | None,
    train_freq: TrainFreq,
    replay_buffer: ReplayBuffer,
    action_noise: ActionNoise | None,
    learning_starts: int,
    log_interval: int | None,
    step: Any,
) -> RolloutReturn:
    """
    Does what SB3's method does, in the same order. Its variables have the same names, which SB3's callbacks read.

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

        if len(ended := dones.nonzero()[0]):
            num_collected_episodes += len(ended)
            if action_noise is not None:
                action_noise.reset(**{"indices": ended.tolist()} if n_envs > 1 else {})
            _count_episodes(self, len(ended), log_interval)
    if callback is not None:
        callback.on_rollout_end()
    return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, True)


def _count_episodes(model: "Learner", n_ended: int, log_interval: int | None) -> None:
    """Each log sees the count of the episode at which it is due. Where nothing is written, one stands for all."""
    before = model._episode_num
    if log_interval is not None:
        due = range(before - before % log_interval + log_interval, before + n_ended + 1, log_interval)
        for model._episode_num in due[:1] if model._loop.logs_nothing else due:  # noqa: B020
            model.dump_logs()
    model._episode_num = before + n_ended
