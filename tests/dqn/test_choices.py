"""Several choices at once."""

import itertools
import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_qext import C51, DQN, ActionRule, DoubleDQN, HeldActions, JointChoices, NoisyDQN, Rainbow, SeparateChoices
from sb3_qext.core.choice_spaces import ChoiceSpace
from sb3_qext.core.observations import leaves
from sb3_qext.dqn.choices import discrete_actions
from tests.contract.tasks import Task, build, episodes, observation_space, samples
from tests.dqn.tables import assert_near
from tests.learner.test_compiled import assert_same_weights, env_of, make

SPACES = {
    "multi_discrete": spaces.MultiDiscrete([3, 2], start=[-1, 5]),
    "grid": spaces.MultiDiscrete([[2, 3], [3, 3]], dtype=np.int32),
    "multi_binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(2)]),
    "nested": spaces.Dict(
        move=spaces.Discrete(3), arm=spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.Discrete(2)])
    ),
}
both = pytest.mark.parametrize("encoding", [JointChoices, SeparateChoices])


def flat(action):
    return np.concatenate([np.ravel(part) for _, part in leaves(action)]).tolist()


class Choosing(Task):
    def step(self, action):
        assert self.action_space.contains(action)
        before, self.observation, self.time = self.observation, self.observation_space.sample(), self.time + 1
        self.steps.append((before, action))
        return self.observation, float(sum(flat(action))), False, self.time == 5, {}


class Masked(Choosing):
    """In each choice, option ``time % size`` is illegal."""

    def action_masks(self):
        return np.concatenate([np.arange(size) != self.time % size for size in ChoiceSpace(self.action_space).sizes])

    def step(self, action):
        choices = ChoiceSpace(self.action_space)
        assert self.action_masks()[choices.from_env([action])[0] + choices.offsets].all()
        return super().step(action)


def choosing(name, cls=Choosing):
    return cls(observation_space("vector"), SPACES[name])


@both
@pytest.mark.parametrize("name", SPACES)
def test_actions_come_back_from_their_encoding_in_the_envs_own_structure(name, encoding):
    actions, drawn = encoding(SPACES[name]), samples(SPACES[name], 20)
    back = actions.to_env(actions.from_env(drawn))
    assert all(map(SPACES[name].contains, back))
    assert list(map(flat, back)) == list(map(flat, drawn))


def test_a_small_product_gets_one_joint_head_and_a_large_one_costs_its_sum():
    small, large = (discrete_actions(spaces.MultiDiscrete(sizes)) for sizes in ([4, 4, 4], [10] * 30))
    assert (type(small), small.n, type(large), large.n) == (JointChoices, 64, SeparateChoices, 300)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.integers(0, 99))
def test_separate_choices_average_their_outputs_and_find_the_best_legal_combination(sizes, seed):
    actions, generator = SeparateChoices(spaces.MultiDiscrete(sizes)), th.Generator().manual_seed(seed)
    outputs, legal = th.randn(1, sum(sizes), 2, generator=generator), th.rand(1, sum(sizes), generator=generator) < 0.6
    legal[0, actions.offsets] = True
    arranged, values = actions.arrange(outputs), {}
    for combination in itertools.product(*map(range, sizes)):
        columns = np.add(combination, actions.offsets)
        assert_near(actions.score(arranged, th.tensor([combination]))[0], outputs[0, columns].mean(0))
        if legal[0, columns].all():
            values[combination] = outputs[0, columns].mean().item()
    assert tuple(actions.choose(arranged.mean(2), legal)[0].tolist()) == max(values, key=values.get)
    joint = JointChoices(spaces.MultiDiscrete(sizes))
    assert list(map(tuple, joint.to_env(joint.legal(legal.numpy())[0].nonzero()[0]).tolist())) == list(values)


@pytest.mark.parametrize("rule", [ActionRule, HeldActions])
def test_each_separate_choice_explores_by_itself(rule):
    actions, rule, rng = SeparateChoices(spaces.MultiDiscrete([5, 5])), rule(), np.random.default_rng(0)
    observations, starts = {"": np.zeros(20)}, np.zeros(20, bool)
    steps = [rule.explore(lambda _: np.full((20, 2), -1), observations, actions, 0.3, rng, starts) for _ in range(400)]
    explored = np.concatenate(steps) >= 0
    assert [*explored.mean(0), explored.all(1).mean()] == pytest.approx([0.3, 0.3, 0.09], abs=0.03)


@both
@pytest.mark.parametrize("agent", [DQN, DoubleDQN, NoisyDQN, C51, Rainbow])
def test_every_agent_learns_saves_and_predicts_legal_actions(agent, encoding, tmp_path):
    env = make_vec_env(lambda: choosing("nested", Masked), 2)
    model = build(agent, env, policy_kwargs={"actions_class": encoding}, exploration_initial_eps=0.5).learn(48)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = agent.load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    observation, masks = np.full(4, 50.0), env.env_method("action_masks")[0]
    first, second = (each.predict(observation, deterministic=True, action_masks=masks)[0] for each in (model, loaded))
    assert SPACES["nested"].contains(first) and flat(first) == flat(second)
    assert loaded.q_values(observation, first) == model.q_values(observation[None], [first])[0]
    assert evaluate_policy(loaded.learn(16), env, 2)[0] > 0


class Matching(gym.Env):
    """One step. Each of six switches pays 1 if it shows its bit of the state."""

    observation_space, action_space = spaces.MultiBinary(6), spaces.MultiDiscrete([3] * 6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(2, size=6, dtype=np.int8)
        return self.state, {}

    def step(self, action):
        return self.state, float(np.sum(action == self.state)), True, False, {}


@pytest.mark.parametrize("head", ["scalar", "categorical", "quantile", "implicit"])
def test_every_head_finds_the_best_of_729_actions_and_its_value(head):
    network = {"head": head, "net_arch": [32]} | ({"n_quantiles": 8} if head == "quantile" else {})
    options = {"batch_size": 64, "learning_starts": 200, "learning_rate": 1e-2, "train_freq": 2, "seed": 0}
    model = DoubleDQN("auto", Matching(), gamma=0, policy_kwargs=network, **options).learn(1_600)
    states = np.array(list(itertools.product([0, 1], repeat=6)))
    assert (model.predict(states, deterministic=True)[0] == states).mean() > 0.98
    assert model.q_values(states, states).mean() == pytest.approx(6, abs=1)


@both
@pytest.mark.parametrize("name", ["grid", "nested"])
def test_the_export_gives_each_part_of_the_legal_action(name, encoding, tmp_path):
    env = choosing(name, Masked)
    model = build(DoubleDQN, env, policy_kwargs={"actions_class": encoding}).learn(18)
    model.export_onnx(tmp_path / "agent")
    observations, masks = np.array(samples(env.observation_space, 9)), np.tile(env.action_masks(), (9, 1))
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    parts = session.run(None, {"observation": observations, "action_masks": masks})
    expected = model.predict(observations, deterministic=True, action_masks=masks)[0]
    assert np.concatenate([part.reshape(9, -1) for part in parts], 1).tolist() == list(map(flat, expected))
    names = ["action"] if name == "grid" else ["action.move", "action.arm/0", "action.arm/1"]
    assert sorted(output.name for output in session.get_outputs()) == sorted(names)


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("as_columns", [False, True])
def test_logged_actions_are_read_step_by_step_or_as_minari_keeps_them(name, as_columns):
    space, logged = SPACES[name], episodes(choosing(name), 1)
    taken, model = (
        logged[0]["actions"],
        build(DoubleDQN, choosing(name), policy_kwargs={"actions_class": SeparateChoices}),
    )
    if as_columns:
        logged[0]["actions"] = gym.vector.utils.concatenate(space, taken, gym.vector.utils.create_empty_array(space, 5))
    model.load_dataset(logged)
    stored = model.policy.actions.to_env(model.learn_offline(2).replay_buffer.actions[:5, 0])
    assert list(map(flat, stored)) == list(map(flat, taken))


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([[0, 5]] * 4 + [[0, 7]], "a value of actions lies outside"),
        ([[0.5, 5]] * 5, "do not fit the type"),
        ([[0]] * 5, r"has shape \(5, 1\)"),
        ([[0, 5]] * 4, r"has shape \(4, 2\)"),
    ],
)
def test_bad_logged_actions_are_refused(actions, message):
    env = choosing("multi_discrete")
    with pytest.raises(ValueError, match=message):
        build(DoubleDQN, env).load_dataset([episodes(env, 1)[0] | {"actions": actions}])


def test_a_mask_that_leaves_one_choice_no_option_is_refused():
    model = build(DoubleDQN, choosing("multi_discrete", Masked))
    with pytest.raises(ValueError, match="no legal action in row 0"):
        model.predict(np.zeros(4), action_masks=[1, 1, 1, 0, 0])


@pytest.mark.parametrize("name", ["multi_binary", "nested"])
def test_a_vector_env_gets_its_own_form_of_batch(name):
    envs = gym.vector.SyncVectorEnv([lambda: choosing(name, Masked)] * 2)
    assert Rainbow("auto", envs, learning_starts=8, batch_size=4).learn(40)._n_updates
    assert all(len(env.steps) > 10 for env in envs.envs)


def test_munchausen_targets_need_a_joint_head_and_work_with_it():
    env, options = choosing("grid", Masked), {"target_mode": "munchausen"}
    with pytest.raises(ValueError, match="actions_class=JointChoices"):
        build(DoubleDQN, env, policy_kwargs={"actions_class": SeparateChoices}, **options)
    model = build(DoubleDQN, env, policy_kwargs={"actions_class": JointChoices}, **options).learn(16)
    assert math.isfinite(model.logger.name_to_value["train/loss"])


@pytest.mark.usefixtures("traced_only")
def test_a_compiled_run_equals_an_eager_one():
    fast, eager = (
        make(Rainbow, env=env_of(actions=spaces.MultiDiscrete([5, 5, 4])), compile_update=mode).learn(100)
        for mode in (True, False)
    )
    assert fast.is_compiled
    assert_same_weights(fast, eager)
