"""Relabeling a stack of frames gives what the wrapper would have shown, had the env asked for the new goal."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_qext import CLearning, GoalRelabelingBuffer, QTOpt, as_vec_env
from sb3_qext.core.observations import keyed
from tests.replay.steps import draw, reloaded

LENGTH, DEPTH = 4, 3
SHAPES = {"vector": ((2,), np.float32), "grid": ((3, 2), np.float32), "image": ((8, 8, 3), np.uint8)}


class Counter(gym.Env):
    """Every number of the achieved goal counts the steps from 1."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, kind, goal=9):
        self.flat, self.goal = kind == "flat", goal
        self.shape, self.dtype = SHAPES["vector" if self.flat else kind]
        box = spaces.Box(0, 255, self.shape, self.dtype)
        entries = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
        self.observation_space = spaces.Box(0, 255, (6,)) if self.flat else entries

    def observe(self):
        values = {"observation": 100 + self.t, "achieved_goal": self.t, "desired_goal": self.goal}
        parts = {key: np.full(self.shape, value, self.dtype) for key, value in values.items()}
        return np.concatenate(list(parts.values())) if self.flat else parts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.t == self.goal), False, self.t > LENGTH, {}

    def compute_reward(self, achieved, desired, info):
        assert achieved[0].size == desired[0].size == np.prod(self.shape)
        return (achieved == desired).reshape(len(achieved), -1).all(1)


def stacked(wrapper, kind, goal=9):
    if wrapper == "sb3":
        return VecFrameStack(DummyVecEnv([lambda: Counter(kind, goal)]), DEPTH)
    return DummyVecEnv([lambda: FrameStackObservation(Counter(kind, goal), DEPTH, padding_type=wrapper)])


def layout(kind):
    return {"state_dim": 4, "goal_slice": (2, 4)} if kind == "flat" else {}


def episode_for(wrapper, kind, goal):
    env = as_vec_env(stacked(wrapper, kind, goal))
    return [env.reset(), *(env.step(np.zeros((1, 1)))[0] for _ in range(LENGTH - 1))]


CASES = [("sb3", kind) for kind in (*SHAPES, "flat")] + [("reset", "vector"), ("zero", "vector"), ("zero", "flat")]


@pytest.mark.parametrize(("wrapper", "kind"), CASES)
def test_a_relabeled_stack_is_the_one_that_the_env_shows_for_that_goal(wrapper, kind):
    options = {"replay_buffer_class": GoalRelabelingBuffer, "learning_starts": 99, "buffer_size": 50, "device": "cpu"}
    model = QTOpt("auto", stacked(wrapper, kind), replay_buffer_kwargs={"relabel_next": 1} | layout(kind), **options)
    buffer = reloaded(model.learn(LENGTH).replay_buffer)
    buffer.set_env(model.env)
    batch = draw(buffer, 30)
    assert batch.rewards.eq(1).all()
    for row, step in enumerate(batch.slots.tolist()):
        for key, expected in keyed(episode_for(wrapper, kind, step + 2)[step]).items():
            assert batch.observations[key][row].equal(th.tensor(expected[0]))


@pytest.mark.parametrize(("wrapper", "kind"), CASES)
@pytest.mark.parametrize("critic_type", ["contrastive", "classifier"])
def test_c_learning_trains_on_stacks_and_opens_without_its_env(wrapper, kind, critic_type, tmp_path):
    options = {"learning_starts": 4, "buffer_size": 50, "batch_size": 8, "replay_buffer_kwargs": layout(kind)}
    network = {"net_arch": [8], "critic_type": critic_type}
    model = CLearning("auto", stacked(wrapper, kind), policy_kwargs=network, device="cpu", **options).learn(12)
    assert model.logger.name_to_value["goal/final_distance"] == pytest.approx(4 * np.prod(Counter(kind).shape) ** 0.5)
    model.save(tmp_path / "model")
    observation, loaded = model.env.reset(), CLearning.load(tmp_path / "model", device="cpu")
    assert loaded.density_ratio(observation, [0.5]) == model.density_ratio(observation, [0.5])


def test_sb3s_agents_say_how_many_frames_there_are():
    env = stacked("sb3", "vector")
    options = {"env": env, "gamma": 0.9, "n_stack": DEPTH, "relabel_next": 1}
    model = SAC("MultiInputPolicy", env, replay_buffer_class=GoalRelabelingBuffer, replay_buffer_kwargs=options)
    assert model.learn(LENGTH).replay_buffer.sample(20).rewards.eq(1).all()


def test_a_depth_that_does_not_fit_is_refused():
    space = Counter("vector").observation_space
    with pytest.raises(ValueError, match=r"shape \(2,\) does not hold 3 frames"):
        GoalRelabelingBuffer(9, space, Counter.action_space, n_stack=3)
