# DrQ(epsilon) (Kostrikov et al. 2021; Agarwal et al. 2021):
# rl_zoo3 train --algo double_dqn --env PongNoFrameskip-v4 -conf drq

atari:
  n_timesteps: 100_000
  policy: CnnPolicy
  native_atari: true
  buffer_size: 100_000
  learning_rate: 1e-4
  learning_starts: 1_600
  batch_size: 32
  gamma: 0.99
  train_freq: 1
  n_steps: 10
  target_mode: double
  target_update_interval: 1
  max_grad_norm: 10
  prioritized_replay: false
  exploration_initial_eps: 1
  exploration_final_eps: 0.01
  exploration_fraction: 0.05
  policy_kwargs:
    net_arch: [512]
    head: scalar
    dueling: true
    noisy: null
    random_shift: 4
    optimizer_kwargs:
      eps: 1.5e-4
