# NoisyDQN. A key that is left out has the constructor's default.

default:
  n_timesteps: 100_000

# A quick first run, tuned for this env as the Zoo's own entries are. It is too short to need the compiler.
CartPole-v1:
  n_timesteps: 25_000
  n_envs: 8
  train_freq: 1
  gradient_steps: 1
  learning_rate: lin_2e-3
  n_steps: 10
  target_update_interval: 32
  exploration_fraction: 0.15
  policy_kwargs:
    net_arch: [64, 64]

# After Fortunato et al. 2018, but with independent noise, where their DQN has factorised noise.
# The full buffer takes about 7.1 GB.
atari:
  n_timesteps: 1e7
  policy: CnnPolicy
  native_atari: true
  buffer_size: 1_000_000
  learning_rate: 2.5e-4
  learning_starts: 20_000
  batch_size: 32
  gamma: 0.99
  train_freq: 4
  target_update_interval: 8_000
  eval_eps: 0.001
  n_steps: 1
  target_mode: target
  exploration_fraction: 0
  exploration_final_eps: 0
  policy_kwargs:
    layer_norm: false
    normalize_values: false
    optimizer_class: stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike
    optimizer_kwargs:
      alpha: 0.95
      eps: 1e-5
      centered: true
