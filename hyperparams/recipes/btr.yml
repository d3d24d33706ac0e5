# Beyond The Rainbow (Clark et al., arXiv 2411.03820). The full buffer takes about 7.5 GB.
# rl_zoo3 train --algo rainbow --env ALE/Pong-v5 -conf btr

atari:
  n_timesteps: 5e7
  policy: CnnPolicy
  native_atari: true
  n_envs: 64
  env_kwargs:
    terminal_on_life_loss: false
  buffer_size: 1_048_576
  learning_rate: 1e-4
  learning_starts: 200_000
  batch_size: 256
  gamma: 0.997
  train_freq: 1  # one update for 64 env steps
  n_steps: 3
  target_mode: munchausen
  munchausen_alpha: 0.9
  munchausen_temperature: 0.03
  munchausen_clip: -1
  target_update_interval: 32_000  # 500 updates
  max_grad_norm: 10
  prioritized_replay: true
  priority_alpha: 0.2
  exploration_initial_eps: 1
  exploration_final_eps: 0.01
  exploration_fraction: 0.04
  policy_kwargs:
    features_extractor_class: sb3_qext.ImpalaEncoder
    features_extractor_kwargs:
      width: 2
      spectral_norm: true
      pool_to: 6
    net_arch: [512]
    head: implicit
    n_quantiles: 8
    dueling: true
    noisy: factorised
    optimizer_kwargs:
      eps: 1.95e-5
