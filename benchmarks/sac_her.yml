# SB3's SAC with HER, with small networks and an update at every step. It is not tuned.

FetchReach-v4:
  n_timesteps: 20000
  policy: MultiInputPolicy
  learning_rate: 0.001
  learning_starts: 1000
  batch_size: 128
  gamma: 0.95
  normalize: true
  replay_buffer_class: HerReplayBuffer
  buffer_size: 20000
  policy_kwargs: dict(net_arch=[64, 64])

PointMaze_UMaze-v3:
  n_timesteps: 100000
  policy: MultiInputPolicy
  learning_rate: 0.001
  learning_starts: 30000
  env_wrapper: sb3_qext.zoo.envs.ReportSuccess
  batch_size: 128
  gamma: 0.99
  replay_buffer_class: HerReplayBuffer
  buffer_size: 100000
  policy_kwargs: dict(net_arch=[64, 64, 64])
