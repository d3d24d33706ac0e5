import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_qext import PCL, CLearning, DoubleDQN, FinalActionMask, QTOpt, Rainbow
from tests.contract.tasks import (
    DISCRETE,
    OFFSET,
    EachStep,
    MaskedTask,
    Task,
    build,
    every_agent,
    every_family,
    every_q_learner,
    samples,
    stack,
    task,
    values,
    vec_task,
    weights,
)

KINDS = ["vector", "image", "dict", "discrete", "multi_discrete", "multi_binary", "float64"]


def stored(model):
    """The distinct stored pairs of observation and successor, with their rewards."""
    model.replay_buffer.n_steps = 1
    batch = model.replay_buffer.sample(1_000)
    rows = [batch.observations.flatten(1), batch.next_observations.flatten(1), batch.rewards]
    return set(map(tuple, th.cat(rows, dim=1).tolist()))


def lived(env):
    steps = [step for each in env.get_attr("steps") for step in each]
    return {(*before.tolist(), *after.tolist(), float(np.float32(reward))) for before, _, reward, after in steps}


@every_agent
@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_trains_and_predicts_in_the_envs_own_layout(agent, kind):
    env = task(agent, kind)
    model = build(agent, env)
    before = weights(model)
    model.learn(16)
    assert model._n_updates == 2
    assert not th.equal(weights(model), before)

    observations = samples(env.observation_space, 3)
    batch = stack(observations)
    for deterministic in (False, True):
        actions, state = model.predict(batch, deterministic=deterministic)
        action = model.predict(observations[1], deterministic=deterministic)[0]
        assert state is None
        assert (actions.shape, action.shape) == ((3, *env.action_space.shape), env.action_space.shape)
        assert all(env.action_space.contains(each) for each in (action, *actions))
    np.testing.assert_allclose(action, actions[1], atol=1e-5)
    per_row = (3,) if agent in DISCRETE else ()
    assert values(model, batch).shape == (3, *per_row)
    assert values(model, observations[1]).shape == per_row
    np.testing.assert_allclose(values(model, observations[1]), values(model, batch)[1], rtol=1e-3, atol=1e-5)


@every_family
def test_predict_reads_lists_and_refuses_what_is_no_observation(agent):
    model = build(agent)
    observation = np.full(4, OFFSET, np.float32)
    expected = model.predict(observation, deterministic=True)[0]
    for same in (observation.tolist(), observation.astype(np.float64), np.broadcast_to(observation[0], 4)):
        np.testing.assert_array_equal(model.predict(same, deterministic=True)[0], expected)
    for wrong, message in [
        (np.zeros(5), "shape"),
        (observation * np.nan, "non-finite"),
        ((observation, {}), "reset"),
        ({"x": observation}, "does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(wrong)


def test_actions_that_start_at_minus_one_are_taken_and_learned():
    class PaysForMinusOne(Task):
        def step(self, action):
            observation, _, _, _, info = super().step(action)
            return observation, float(action == -1), True, False, info

    env = task(DoubleDQN, "discrete", PaysForMinusOne)
    model = build(DoubleDQN, env, learning_starts=60, train_freq=1, batch_size=16, learning_rate=0.03).learn(120)
    assert {int(step[1]) for step in env.steps} == {-1, 0, 1}
    assert model.predict(np.arange(2, 7), deterministic=True)[0].tolist() == [-1] * 5


@pytest.mark.parametrize("agent", [QTOpt, PCL, CLearning])
def test_actions_may_be_matrices_of_float64(agent):
    env = task(agent)
    env.action_space = spaces.Box(-3, 5, (2, 3), np.float64)
    model = build(agent, env).learn(16)
    assert env.action_space.contains(model.predict(env.observation)[0])
    assert values(model, env.observation).shape == ()


@every_q_learner
@pytest.mark.parametrize("normalized", [False, True])
def test_several_envs_store_raw_steps_with_true_final_observations(agent, normalized):
    env = vec_task(agent, n_envs=3)
    env = VecNormalize(env, clip_obs=0.1, clip_reward=0.1) if normalized else env  # clipping cannot be undone
    model = build(agent, env).learn(36)
    assert len(lived(env)) == 36
    assert stored(model) == lived(env)


@every_agent
def test_batches_are_scaled_as_the_observations_that_the_agent_acts_on(agent):
    batches = []

    class Watched(agent):
        def extra_losses(self, batch):
            batches.append(batch.observations[""])
            return {}

    env = VecNormalize(vec_task(agent, n_envs=2))
    model = build(agent, env)
    model.__class__ = Watched
    model.learn(24)
    assert batches
    # CLearning scales raw batches itself, so that achieved and desired goals stay comparable.
    assert all((batch - (OFFSET if agent is CLearning else 0)).abs().max() < 5 for batch in batches)


@every_family
def test_the_normaliser_may_cover_some_keys_of_a_dict_with_images(agent):
    env = VecNormalize(vec_task(agent, "dict", 2), norm_obs_keys=["position"], clip_obs=0.1)
    model = build(agent, env).learn(16)
    model.replay_buffer.n_steps = 1
    batch = model.replay_buffer.sample(200)
    steps = [step for each in env.get_attr("steps") for step in each]
    expected = {(after["camera"].transpose(2, 0, 1).tobytes(), after["position"].tobytes()) for *_, after in steps}
    pairs = zip(batch.next_observations["camera"], batch.next_observations["position"], strict=True)
    assert {(camera.numpy().tobytes(), position.numpy().tobytes()) for camera, position in pairs} == expected


@every_q_learner
@pytest.mark.parametrize("kind", ["vector", "image"])
def test_frame_stacks_come_back_from_the_buffer_as_the_env_gave_them(agent, kind):
    env = VecFrameStack(vec_task(agent, kind, 2), 3)
    env = VecNormalize(env) if kind == "vector" else env
    seen = EachStep(lambda model: (model._last_original_obs if kind == "vector" else model._last_obs).copy())
    model = build(agent, env).learn(16, seen)
    found = {row.numpy().tobytes() for row in model.replay_buffer.sample(200).observations}
    assert found == {row.tobytes() for rows in seen.results.values() for row in rows}
    assert [layout.depth for layout in model.replay_buffer.layouts.values()] == [3]
    assert model.predict(env.reset())[0].shape == (2, *env.action_space.shape)


@every_agent
def test_a_stack_outside_the_normaliser_is_refused_by_name(agent):
    with pytest.raises(ValueError, match=r"VecNormalize\(VecFrameStack\(env\)\)"):
        build(agent, VecFrameStack(VecNormalize(vec_task(agent, "float64")), 2))


def test_a_stack_outside_a_normaliser_of_rewards_works():
    env = VecFrameStack(VecNormalize(vec_task(Rainbow, "image"), norm_obs=False), 2)
    model = build(Rainbow, env).learn(16)
    model.replay_buffer.n_steps = 1
    assert set(model.replay_buffer.sample(50).rewards.flatten().tolist()) <= {9, 10, 11}


@pytest.mark.parametrize("agent", [Rainbow, QTOpt])
@pytest.mark.parametrize("arrange", [VecTransposeImage, lambda env: env])
def test_normalised_images_work_with_their_channels_first_or_last(agent, arrange):
    env = VecNormalize(arrange(VecFrameStack(vec_task(agent, "image"), 2)))
    model = build(agent, env).learn(16)
    assert model.replay_buffer.sample(8).observations.max() == 255
    assert env.action_space.contains(model.predict(env.reset())[0][0])


def test_gymnasiums_frame_stack_is_stored_frame_by_frame():
    model = build(Rainbow, gym.wrappers.FrameStackObservation(task(Rainbow), 3)).learn(16)
    assert [layout.depth for layout in model.replay_buffer.layouts.values()] == [3]


def test_envs_in_other_processes_give_the_same_run():
    def make():
        return FinalActionMask(task(Rainbow, cls=MaskedTask))

    env = SubprocVecEnv([make, make], start_method="fork")
    try:
        apart = build(Rainbow, VecNormalize(env)).learn(32)
    finally:
        env.close()
    together = build(Rainbow, VecNormalize(vec_task(Rainbow, n_envs=2, cls=MaskedTask))).learn(32)
    th.testing.assert_close(weights(apart), weights(together))


@every_agent
def test_the_wrong_kind_of_action_names_the_class_to_use(agent):
    other, advice = (QTOpt, "Use QTOpt") if agent in DISCRETE else (Rainbow, "Use DQN")
    env = task(agent)
    env.action_space = task(other).action_space
    with pytest.raises(ValueError, match=advice):
        build(agent, env)
    env.action_space = spaces.Tuple([spaces.Discrete(2), spaces.Text(3)])
    with pytest.raises(ValueError, match="ActionWrapper"):
        build(agent, env)


@pytest.mark.parametrize("agent", [QTOpt, PCL, CLearning])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, np.inf, (1,)), "bound high"),
        (spaces.Box(np.finfo(np.float32).min, 0, (1,)), "bound low"),
        (spaces.Box(0, 3, (1,), np.int64), "Box of floats"),
    ],
)
def test_a_box_that_cannot_be_searched_is_refused(agent, space, message):
    env = task(agent)
    env.action_space = space
    with pytest.raises(ValueError, match=message):
        build(agent, env)


@every_family
def test_unsupported_observations_name_the_wrapper_that_helps(agent):
    env = Task(spaces.MultiDiscrete([[2, 2], [3, 3]]), task(agent).action_space)
    with pytest.raises(ValueError, match="FlattenObservation"):
        build(agent, env)
    if agent is not CLearning:
        assert build(agent, gym.wrappers.FlattenObservation(env)).learn(12)._n_updates == 1


@pytest.mark.parametrize("agent", [Rainbow, QTOpt])
@pytest.mark.parametrize(
    ("space", "policy"),
    [
        ("vector", "MlpPolicy"),
        ("float64", "MlpPolicy"),
        ("image", "CnnPolicy"),
        ("dict", "MultiInputPolicy"),
        (spaces.Box(0, 1, (10, 10, 4), bool), "CnnPolicy"),
        (spaces.Box(0, 1, (40, 48, 3)), "CnnPolicy"),
        (spaces.Box(0, 1, (1, 1, 5)), "MlpPolicy"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), "MultiInputPolicy"),
    ],
)
def test_the_automatic_policy_follows_from_the_space(agent, space, policy):
    env = task(agent, space)
    model = build(agent, env, "auto").learn(12)
    assert type(model.policy).__name__ == policy
    assert env.action_space.contains(model.predict(env.reset()[0])[0])
