"""Choices with amounts."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_qext import PCL, CLearning, DoubleDQN, QTOpt
from sb3_qext.qtopt.mixed import MixedActions
from tests.contract.tasks import build, episodes, observation_space, samples
from tests.dqn.tables import assert_near
from tests.dqn.test_choices import Choosing, flat
from tests.learner.test_compiled import assert_same_weights, env_of, make

MIXED = spaces.Dict(
    force=spaces.Box(1, 5, (2,)), tool=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
)


def mixed_env():
    return Choosing(observation_space("vector"), MIXED)


def test_the_critic_sees_each_choice_one_hot_and_the_env_gets_the_highest_score():
    actions, encoded = MixedActions(MIXED), np.float32([[-1, 0.5, 0.1, 0.3, -0.2, 0.9, 0.8, -0.5, -0.4]])
    assert actions.as_taken(th.from_numpy(encoded)).tolist() == [[-1, 0.5, 0, 1, 0, 1, 0, 0, 1]]
    assert flat(actions.to_env(encoded)[0]) == [1, 4, 2, 0, 1]
    drawn = samples(MIXED, 10)
    assert_near(list(map(flat, actions.to_env(actions.from_env(drawn)))), list(map(flat, drawn)))


class Workshop(gym.Env):
    """One step. In state ``s`` the tool ``s`` pays 1 more, and each tool has its own best force."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 10, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        tool, (force,) = action
        return self.state, float((tool == self.state) - abs(force - (2, 8, 5)[tool]) / 4), True, False, {}


@pytest.mark.parametrize("agent", [QTOpt, PCL])
def test_the_search_finds_the_best_choice_with_its_own_amount(agent):
    options = {"learning_starts": 400, "learning_rate": 1e-2, "batch_size": 64, "policy_kwargs": {"net_arch": [32, 32]}}
    model = agent("auto", Workshop(), gamma=0, n_steps=1, seed=0, **options).learn(1_200)
    best = model.predict(np.arange(2), deterministic=True)[0]
    assert_near(list(map(flat, best)), [[0, 2], [1, 8]], atol=0.8)
    assert model.q_values(1, (1, [8.0])) == pytest.approx(1, abs=0.2)


def test_a_model_saves_learns_from_a_log_and_exports(tmp_path):
    env = make_vec_env(mixed_env, 2)
    build(QTOpt, env).learn(24).save(tmp_path / "model")
    model = QTOpt.load(tmp_path / "model", env)
    model.load_dataset(episodes(mixed_env(), 2))
    assert evaluate_policy(model.learn_offline(2), env, 2)[0] > 0
    model.export_onnx(tmp_path / "agent")
    observations = np.array(samples(env.observation_space, 4))
    parts = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(None, {"observation": observations})
    expected = model.predict(observations, deterministic=True)[0]
    assert_near(np.concatenate([part.reshape(4, -1) for part in parts], 1), list(map(flat, expected)))


@pytest.mark.parametrize("agent", [DoubleDQN, CLearning])
def test_the_other_agents_name_those_that_take_such_actions(agent):
    with pytest.raises(ValueError, match="Use QTOpt or PCL"):
        build(agent, mixed_env())


@pytest.mark.usefixtures("traced_only")
def test_a_compiled_run_equals_an_eager_one():
    fast, eager = (make(QTOpt, env=env_of(actions=MIXED), compile_update=mode).learn(80) for mode in (True, False))
    assert fast.is_compiled
    assert_same_weights(fast, eager)
