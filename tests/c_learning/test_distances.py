import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import CLearning, GoalDistanceCallback
from tests.c_learning.goals import Scripted
from tests.dqn.tables import assert_near, build

LONG = [[6, 8], [0, 1], [3, 4], [0, 2]]  # 10, 1, 5 and 2 from the goal
SHORT = [[0, 4], [0, 0]]


def logged(model, prefix="goal"):
    names = ["initial", "final", "average", "minimum", "delta"]
    return [model.logger.name_to_value[f"{prefix}/{name}_distance"] for name in names]


def agent(cls, env, policy="MultiInputPolicy", **options):
    options |= {"buffer_size": 100, "policy_kwargs": {"net_arch": [2]}}
    return SAC(policy, env, device="cpu", **options) if cls is SAC else build(cls, env, policy, train_freq=1, **options)


@pytest.mark.parametrize("cls", [CLearning, SAC])
@pytest.mark.parametrize("normalized", [False, True])
def test_distances_are_means_over_the_episodes_of_all_envs_in_raw_units(cls, normalized):
    envs = DummyVecEnv([lambda: Scripted(LONG, 50), lambda: Scripted(SHORT, 50, success_key="success")])
    model = agent(cls, VecNormalize(envs, clip_obs=0.1) if normalized else envs)
    model.learn(6, callback=GoalDistanceCallback() if cls is SAC else None, log_interval=None)
    # One long episode and three short ones
    assert_near(logged(model), [(10 + 12) / 4, 2 / 4, (4.5 + 6) / 4, 1 / 4, (8 + 12) / 4])
    assert model.logger.name_to_value["rollout/success_rate"] == 0.75


def test_distances_can_use_some_coordinates_of_a_flat_goal():
    callback = GoalDistanceCallback(state_dim=3, goal_slice=(1, 3), coordinates=[0], prefix="x")
    model = agent(SAC, Scripted(LONG, flat=True), "MlpPolicy").learn(3, callback=callback, log_interval=None)
    assert_near(logged(model, "x"), [6, 0, 2.25, 0, 6])


def test_the_window_forgets_older_episodes():
    model = agent(CLearning, DummyVecEnv([lambda: Scripted(SHORT), lambda: Scripted(LONG)]), stats_window_size=1)
    assert_near(logged(model.learn(6, log_interval=None)), [10, 2, 4.5, 1, 8])


def test_a_continued_run_goes_on_with_its_episode():
    model = agent(CLearning, Scripted(LONG)).learn(2).learn(1, reset_num_timesteps=False, log_interval=None)
    assert_near(logged(model), [10, 2, 4.5, 1, 8])


def test_a_new_run_drops_the_episode_that_was_cut_even_at_the_same_distance():
    model = agent(CLearning, Scripted([[0, 4], [0, 1], [4, 0], [0, 3]])).learn(2).learn(3, log_interval=None)
    assert_near(logged(model), [4, 3, 3, 1, 1])
