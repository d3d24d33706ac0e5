import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_qext import C51, PCL, DoubleDQN, GoalRelabelingBuffer, NoisyDQN, QTOpt, Rainbow
from sb3_qext.replay.access import check_buffer
from sb3_qext.replay.goal_buffer import future_offsets
from sb3_qext.replay.goals import reported_success
from sb3_qext.replay.sources import Needs
from tests.replay.steps import GOALS, QUICK, GoalCounter, add, draw, reloaded

FLAT = spaces.Box(-1e4, 1e4, (3,))  # a decoy, the achieved goal and the desired goal


def goal_buffer(size=100, n_envs=1, flat=False, **kwargs):
    kwargs = {"goal_tolerance": 0.1, "gamma": 0.5} | kwargs | ({"state_dim": 2, "goal_slice": (1, 2)} if flat else {})
    return GoalRelabelingBuffer(size, FLAT if flat else GOALS, spaces.Discrete(2), "cpu", n_envs, **kwargs)


def add_path(buffer, path, ending="truncated", goal=-1, reward=0.0, info=None):
    """Env ``i`` achieves ``path + 1000 * i``. ``reward`` and ``info`` belong to the last step."""

    def observe(t):
        here = (path[t] + 1000 * np.arange(buffer.n_envs, dtype=np.float32))[:, None]
        desired = np.full_like(here, np.broadcast_to(goal, len(path))[t])
        parts = {"observation": -here, "achieved_goal": here, "desired_goal": desired}
        return parts if buffer.observation_space == GOALS else np.concatenate(list(parts.values()), 1)

    for t in range(len(path) - 1):
        add(buffer, observe(t), observe(t + 1), *((reward, ending, info) if t == len(path) - 2 else ()))
    return buffer


def starts_and_goals(buffer, size=500, **kwargs):
    batch, goals = draw(buffer, size, **kwargs), buffer.goals
    assert goals.desired(batch.observations).equal(goals.desired(batch.next_observations))
    return goals.achieved(batch.observations)[:, 0], goals.desired(batch.observations)[:, 0]


def pairs(*columns):
    return set(zip(*(column.tolist() for column in columns), strict=True))


def outcomes(buffer, **kwargs):
    """The return and the discount, by start and goal."""
    batch, (starts, goals) = draw(buffer, 500, **kwargs), starts_and_goals(buffer, **kwargs)
    return {(start, goal): rest for start, goal, *rest in pairs(starts, goals, batch.returns, batch.discounts)}


@pytest.mark.parametrize("gamma", [0, 0.3, 0.99, 1])
@pytest.mark.parametrize("remaining", [1, 2, 7])
def test_future_offsets_follow_the_truncated_geometric_law(gamma, remaining):
    uniforms = th.cat([(th.arange(10_000).double() + 0.5) / 10_000, th.tensor([0, np.nextafter(1, 0)])])
    offsets = future_offsets(uniforms, th.full((10_002,), remaining), th.tensor(gamma))
    law = float(gamma) ** np.arange(remaining)
    assert offsets.bincount(minlength=remaining).numpy() / 10_000 == pytest.approx(law / law.sum(), abs=4e-4)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("ending", [None, "truncated", "terminated"])
def test_each_row_has_the_goal_of_its_kind(flat, ending):
    shares = {f"relabel_{kind}": 0.2 for kind in ("original", "next", "future", "last")}
    buffer = add_path(goal_buffer(n_envs=2, flat=flat, **shares), [0, 1, 2, 3], ending)
    starts, goals = starts_and_goals(buffer, 5_000)
    found = {kind: pairs(starts[rows], goals[rows]) for kind, rows in buffer.rows(5_000).items()}
    steps = [(base, base + t) for base in (0, 1000) for t in range(3)]
    assert found == {
        "original": {(s, -1) for _, s in steps},
        "next": {(s, s + 1) for _, s in steps},
        "future": {(s, g) for base, s in steps for g in range(s + 1, base + 4)},
        "last": {(s, base + 3) for base, s in steps},
        "random": {(s, g + 1) for _, s in steps for _, g in steps},
    }


@pytest.mark.parametrize("kind", ["next", "future", "last", "original"])
def test_a_single_one_step_episode_can_be_sampled(kind):
    buffer = add_path(goal_buffer(**{f"relabel_{kind}": 1}), [0, 1], goal=1)
    assert pairs(*starts_and_goals(buffer, 1)) == {(0, 1)}


@pytest.mark.parametrize("length", [10, 40])
def test_future_goals_stay_later_in_the_episode_of_a_wrapped_buffer(length):
    buffer = goal_buffer(15, relabel_future=1)
    for first in (0, 100):
        add_path(buffer, range(first, first + length + 1))
    kept = [*range(length), *range(100, 100 + length)][-15:]
    expected = {(s, g) for s in kept for g in range(s + 1, s // 100 * 100 + length + 1)}
    assert pairs(*starts_and_goals(buffer, 5_000, gamma=1)) == expected


class Pays(GoalCounter):
    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) * 1.0


class PaysAndEnds(Pays):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class OneAtATime(GoalCounter):
    def compute_reward(self, achieved, desired, info):
        return float(achieved.item() == desired.item())

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)


@pytest.mark.parametrize("env", [None, PaysAndEnds(), OneAtATime()])
def test_a_relabeled_goal_moves_the_ending(env):
    buffer = add_path(goal_buffer(env=env, relabel_next=0), [0, 1, 2, 3], "terminated", goal=3, reward=1)
    found = outcomes(buffer)
    assert found[0, 1] == found[2, 3] == [1, 0]
    assert found[2, 1] == [0, 0.5]
    found = outcomes(buffer, n_steps=3)
    assert [found[0, goal] for goal in (1, 2, 3)] == [[1, 0], [0.5, 0], [0.25, 0]]
    assert found[1, 1] == [0, 0.25]


def test_a_relabeled_window_ends_at_the_state_that_reaches_the_goal():
    buffer = add_path(goal_buffer(relabel_future=1), range(9))
    batch = draw(buffer, 200, n_steps=3)
    ends = th.minimum(batch.observations["achieved_goal"] + 3, batch.observations["desired_goal"])
    assert batch.next_observations["achieved_goal"].equal(ends)
    batch = draw(buffer, 200, n_steps=3, sequences=True)
    assert batch.valid.equal(
        (batch.observations["achieved_goal"] < batch.observations["desired_goal"])[..., 0] & batch.valid
    )
    assert (batch.next_observations["desired_goal"] == batch.observations["desired_goal"][:, :1]).all()


@pytest.mark.parametrize("info", [{}, {"is_success": True}, {"success": True}])
def test_without_compute_terminated_a_success_becomes_a_truncation(info):
    buffer = goal_buffer(env=Pays(), goal_tolerance=None, relabel_original=0.5)
    found = outcomes(add_path(buffer, [0, 1, 2], "terminated", goal=2, reward=1, info=info))
    assert found[1, 1] == [0, 0.5]
    assert found[0, 1] == [1, 0.5]


@pytest.mark.parametrize("env", [None, Pays(), PaysAndEnds()])
def test_a_crash_ends_the_episode_for_every_goal(env):
    found = outcomes(add_path(goal_buffer(env=env, relabel_next=0), [0, 1, 2], "terminated", goal=9))
    assert found[1, 1] == [0, 0]


def test_an_original_window_stops_where_the_env_moves_its_goal():
    buffer = add_path(goal_buffer(env=Pays(), relabel_original=1), range(5), goal=[7, 7, 4, 4, 4], reward=1)
    assert outcomes(buffer, n_steps=4) == {(0, 7): [0, 0.25], (1, 7): [0, 0.5], (2, 4): [0.5, 0.25], (3, 4): [1, 0.5]}


class ReadsInfos(GoalCounter):
    def compute_reward(self, achieved, desired, infos):
        return np.array([info["bonus"] for info in infos])


class ReadsOneInfo(GoalCounter):
    def compute_reward(self, achieved, desired, info):
        return info["bonus"]


@pytest.mark.parametrize("env", [ReadsInfos(), ReadsOneInfo()])
def test_infos_reach_compute_reward_only_on_request(env):
    with pytest.raises(ValueError, match=r"reads info\['bonus'\].*copy_info_dict"):
        add_path(goal_buffer(env=env), [0, 1], info={"bonus": 7}).sample(4)
    buffer = reloaded(add_path(goal_buffer(env=env, copy_info_dict=True, relabel_next=1), [0, 1], info={"bonus": 7}))
    buffer.set_env(env)
    assert buffer.sample(4).rewards.tolist() == [[7]] * 4


def test_goals_are_judged_raw_and_then_normalised():
    env = VecNormalize(DummyVecEnv([GoalCounter]))
    env.obs_rms["desired_goal"].mean[:] = 3
    sample = add_path(goal_buffer(relabel_next=1), [0, 1]).sample(1, env)
    assert (sample.observations["desired_goal"].item(), sample.rewards.item()) == pytest.approx((-2, 1))


@pytest.mark.parametrize("flat", [False, True])
def test_a_buffer_with_a_tolerance_needs_no_env(flat):
    buffer = add_path(goal_buffer(flat=flat), range(4))
    assert outcomes(reloaded(buffer)) == outcomes(buffer)


def test_a_buffer_loads_without_its_env_and_asks_for_it_when_rewards_are_wanted():
    buffer = reloaded(add_path(goal_buffer(env=Pays()), range(4)))
    assert len(draw(buffer, rewards=False).slots) == 3
    with pytest.raises(ValueError, match="set_env"):
        buffer.sample(4)


def test_a_tolerance_is_judged_on_the_device():
    buffer = add_path(goal_buffer(relabel_original=0.2, relabel_future=0.2, relabel_last=0.2), range(11))
    buffer.place(th.device("meta"))
    assert not buffer.needs_host(rewards=True)
    assert draw(buffer, n_steps=3).returns.is_meta


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (GOALS, {"relabel_next": 0.7, "relabel_last": 0.7}, "add up to 1.4"),
        (GOALS, {"relabel_next": -1}, "relabel_next"),
        (GOALS, {"goal_tolerance": -1}, "goal_tolerance"),
        (GOALS, {"goal_rewards": 1}, "a pair"),
        (FLAT, {}, "Two layouts"),
        (FLAT, {"state_dim": 2}, "do not add up"),
        (FLAT, {"state_dim": 2, "goal_slice": 1}, "a pair"),
        (FLAT, {"state_dim": 2, "goal_slice": slice(0, None, -1)}, "forwards"),
    ],
)
def test_impossible_options_are_refused(space, options, message):
    with pytest.raises(ValueError, match=message):
        GoalRelabelingBuffer(10, space, spaces.Discrete(2), **options)


RELABELING = QUICK | {"replay_buffer_class": GoalRelabelingBuffer, "learning_starts": 30, "batch_size": 16}


@pytest.mark.parametrize("agent", [DoubleDQN, NoisyDQN, C51, Rainbow, QTOpt, PCL])
def test_our_agents_train_on_relabeled_goals_and_resume(agent, tmp_path):
    env = DummyVecEnv([lambda: BitFlippingEnv(4, continuous=issubclass(agent, QTOpt))] * 2)
    model = agent("MultiInputPolicy", env, **RELABELING).learn(48)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    agent.load(tmp_path / "model").load_replay_buffer(tmp_path / "buffer")
    loaded = agent.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.learn(8, reset_num_timesteps=False)._n_updates > model._n_updates > 0
    batch = draw(loaded.replay_buffer, 200)
    missed = (batch.next_observations["achieved_goal"] != batch.observations["desired_goal"]).any(1)
    assert batch.returns.equal(-missed.float())
    assert not missed.all()


def test_the_target_of_a_reached_goal_is_its_reward():
    options = RELABELING | {"replay_buffer_kwargs": {"relabel_next": 1, "goal_tolerance": 0}}
    model = DoubleDQN("MultiInputPolicy", GoalCounter(), **options).learn(36)
    assert model._execution.update.histograms["target"].tolist() == [1] * 16


class PaysTenAtTheEnd(GoalCounter):
    """It has no ``compute_reward``, and its own goal is wider than any tolerance used here."""

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, 10.0 if self.t == 3 else -1.0, self.t == 3, False, {"is_success": self.t == 3}


def test_new_goals_are_not_judged_by_a_tolerance_that_nobody_gave():
    with pytest.raises(ValueError, match=r"no compute_reward.*goal_tolerance=.*goal_rewards="):
        DoubleDQN("MultiInputPolicy", PaysTenAtTheEnd(), **RELABELING).learn(36)
    buffer = add_path(goal_buffer(env=GoalCounter(), goal_tolerance=None), [0, 1])
    with pytest.raises(ValueError, match="no compute_reward"):
        buffer.sample(4)
    check_buffer(buffer, Needs(4, rewards=False))  # as CLearning does
    assert buffer.sample(5).rewards[:, 0].tolist() == [0, 1, 1, 1, 1]
    with pytest.raises(ValueError, match="no compute_reward"):
        check_buffer(reloaded(buffer), Needs(4))


@pytest.mark.parametrize("options", [{"relabel_original": 1}, {"goal_tolerance": 0.1, "goal_rewards": (-1, 10)}])
def test_original_goals_keep_the_reward_and_the_ending_of_the_env(options):
    model = DoubleDQN("MultiInputPolicy", PaysTenAtTheEnd(), replay_buffer_kwargs=options, **RELABELING).learn(36)
    batch = draw(model.replay_buffer, 500)
    achieved, desired = (batch.next_observations[key][:, 0] for key in ("achieved_goal", "desired_goal"))
    reached = th.where(desired == -1, achieved % 100 == 3, achieved == desired)
    assert reached[:100].any()
    assert batch.terminated.equal(reached)
    assert batch.returns.equal(th.where(reached, 10.0, -1.0))


@pytest.mark.parametrize(
    ("options", "ending", "goal", "info", "failed"),
    [
        ({}, "terminated", 9, {}, True),
        ({}, "terminated", 2, {}, False),
        ({}, "truncated", 9, {}, False),
        ({}, "terminated", 9, {"is_success": True}, False),
        ({}, "terminated", 2, {"success": False}, True),
        ({"goal_tolerance": 1}, "terminated", 3, {}, False),
        ({"env": Pays()}, "terminated", 2, {}, False),
        ({"env": Pays()}, "terminated", 9, {}, True),
        ({"env": PaysAndEnds()}, "terminated", 2, {}, False),
        ({"env": PaysAndEnds()}, "terminated", 9, {}, True),
    ],
)
def test_without_rewards_only_a_failure_terminates(options, ending, goal, info, failed):
    buffer = goal_buffer(**{"goal_tolerance": None, "relabel_next": 0.5} | options)
    batch = draw(add_path(buffer, [0, 1, 2], ending, goal, info=info), 40, rewards=False)
    assert pairs(batch.slots, batch.terminated, batch.discounts) == {(0, False, 0.5), (1, failed, 0.5 * (not failed))}


def test_success_is_read_under_either_name():
    infos = [{}, {"is_success": np.float32(1)}, {"success": True}, {"is_success": 0, "success": True}]
    assert [reported_success(info) for info in infos] == [None, True, True, False]


class WithoutHasAttr:
    """As much of a VecEnv as those written for older SB3 versions have."""

    def __init__(self, env):
        self.env_method, self.get_attr = (getattr(DummyVecEnv([env]), name) for name in ("env_method", "get_attr"))


def test_a_vec_env_need_not_have_has_attr():
    buffer = goal_buffer(env=WithoutHasAttr(PaysAndEnds), goal_tolerance=None, relabel_next=1)
    assert outcomes(add_path(buffer, [0, 1])) == {(0, 1): [1, 0]}
    assert outcomes(add_path(goal_buffer(env=object(), relabel_next=1), [0, 1])) == {(0, 1): [1, 0]}


def test_a_copied_buffer_still_asks_the_env():
    buffer = add_path(goal_buffer(env=Pays(), goal_tolerance=None), range(4))
    assert outcomes(copy.deepcopy(buffer)) == outcomes(buffer)


def test_sb3s_agents_must_pass_their_discount():
    env = BitFlippingEnv(4, continuous=True)
    options = {name: value for name, value in RELABELING.items() if name != "compile_update"} | {"gamma": 0.5}
    options["policy_kwargs"] = {"net_arch": [8]}  # SAC edits it
    with pytest.raises(ValueError, match=r"replay_buffer_kwargs=dict\(gamma="):
        SAC("MultiInputPolicy", env, replay_buffer_kwargs={"env": env}, **options).learn(32)
    model = SAC("MultiInputPolicy", env, replay_buffer_kwargs={"env": env, "gamma": 0.5}, **options).learn(32)
    assert (model.replay_buffer.gamma, model._n_updates) == (0.5, 2)


@pytest.mark.parametrize("agent", [SAC, TD3])
def test_sb3s_agents_train_on_relabeled_goals_and_resume(agent, tmp_path):
    env = BitFlippingEnv(4, continuous=True)
    options = {name: value for name, value in RELABELING.items() if name != "compile_update"}
    options |= {"replay_buffer_kwargs": {"env": env, "gamma": 0.9, "n_steps": 2}, "policy_kwargs": {"net_arch": [8]}}
    model = agent("MultiInputPolicy", env, **options).learn(36)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert agent.load(tmp_path / "model").replay_buffer.nbytes == 0
    loaded = agent.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.replay_buffer.set_env(env)
    assert loaded.learn(4, reset_num_timesteps=False)._n_updates == 10
    assert loaded.replay_buffer.sample(200).discounts.unique().tolist() == pytest.approx([0.81, 0.9])


@pytest.mark.parametrize(
    ("env_id", "options", "radius", "miss"),
    [
        ("PointMaze_UMaze-v3", {}, 0.45, 0),
        ("PointMaze_UMaze-v3", {"continuing_task": False}, 0.45, 0),
        ("FetchReach-v4", {}, 0.05, -1),
    ],
)
def test_robotics_envs_judge_each_row(env_id, options, radius, miss):
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    kwargs = {"relabel_future": 0.5} | ({} if options else {"env": env_id})
    env = gym.make(env_id, max_episode_steps=8, **options)
    model = QTOpt("MultiInputPolicy", env, replay_buffer_kwargs=kwargs, **RELABELING).learn(34)
    # A saved buffer makes an env of its id.
    batch = draw(model.replay_buffer if options else reloaded(model.replay_buffer), 200)
    reached = (batch.next_observations["achieved_goal"] - batch.observations["desired_goal"]).norm(dim=1) < radius
    assert 0 < reached.sum() < 200
    assert batch.returns.equal(reached.float() + miss)
    assert batch.terminated.equal(reached & bool(options))
