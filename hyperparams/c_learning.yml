# CLearning. A key that is left out has the constructor's default.
# A lower gamma makes an arm or a car more precise, and a higher one looks further through a maze.

default:
  n_timesteps: 100_000

FetchReach-v4:
  n_timesteps: 20_000
  gamma: 0.9

FetchPush-v4:
  n_timesteps: 300_000
  n_envs: 4
  learning_rate: lin_1e-3
  gamma: 0.9

FetchPickAndPlace-v4:
  n_timesteps: 800_000
  n_envs: 4
  gamma: 0.9

PointMaze_UMaze-v3:
  n_timesteps: 60_000

PointMaze_Medium-v3:
  n_timesteps: 240_000
  n_envs: 4
  gamma: 0.98

# The contrastive critic learns this more slowly: it stops the car a metre or two from its place.
parking-v0:
  n_timesteps: 50_000
  # Episodes of 100 steps. With the env's own 500, the buffer holds few episodes and much standing still.
  env_kwargs:
    config:
      duration: 20
  learning_rate: lin_1e-3
  learning_starts: 3_000
  gamma: 0.9
  train_freq: 1
  max_ratio: 100
  exploration_final_eps: 0
  replay_buffer_kwargs:
    relabel_next: 0.3
    relabel_future: 0.2
  policy_kwargs:
    critic_type: classifier
    net_arch: [128, 128, 128]
    min_log_std: -1
