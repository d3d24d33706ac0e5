# QTOpt with hindsight replay and the env's rewards, for as many steps as our c_learning entries. It is not tuned.

FetchPush-v4:
  n_timesteps: 300_000
  n_envs: 4
  gamma: 0.95
  replay_buffer_class: sb3_qext.GoalRelabelingBuffer

PointMaze_UMaze-v3:
  n_timesteps: 60_000
  gamma: 0.97
  replay_buffer_class: sb3_qext.GoalRelabelingBuffer

PointMaze_Medium-v3:
  n_timesteps: 240_000
  n_envs: 4
  gamma: 0.98
  replay_buffer_class: sb3_qext.GoalRelabelingBuffer
