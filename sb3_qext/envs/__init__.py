"""Built-in tasks. Importing this package registers them with Gymnasium, and loads none of them."""

import gymnasium as gym

gym.register("Grasping-v0", entry_point="sb3_qext.envs.grasping:GraspingEnv")
gym.register("GraspingTest-v0", entry_point="sb3_qext.envs.grasping:GraspingEnv", kwargs={"held_out": True})
