# CLearning. A key that is left out has the constructor's default.
# A lower gamma makes an arm or a car more precise, and a higher one looks further through a maze.

default:
  n_timesteps: 100_000

FetchReach-v4:
  n_timesteps: 20_000
  gamma: 0.9

FetchPush-v4:
  n_timesteps: 200_000
  n_envs: 4
  gamma: 0.9

FetchPickAndPlace-v4:
  n_timesteps: 500_000
  n_envs: 4
  gamma: 0.9

PointMaze_UMaze-v3:
  n_timesteps: 60_000

PointMaze_Medium-v3:
  n_timesteps: 240_000
  n_envs: 4
  gamma: 0.98

parking-v0:
  n_timesteps: 30_000
  # Episodes of 100 steps. With the env's own 500, the buffer holds few episodes and much standing still.
  env_kwargs:
    config:
      duration: 20
  gamma: 0.9
  train_freq: 1
