"""The classes of the guide to extending, which use public names alone."""

import ast
import functools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from sb3_qext import PCL, ActionRule, CLearning, DoubleDQN, LossTerm, QTOpt, Rainbow
from tests.contract import tasks
from tests.contract.test_export import balanced
from tests.dqn.tables import assert_near, blank_env, build, decaying, objective_of, one_step_batch, set_table
from tests.test_docs import ROOT, examples

GUIDE = {"__name__": "guide"}
for node in ast.parse("\n".join(examples(ROOT / "docs" / "extending.md"))).body:
    if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef):
        exec(compile(ast.Module([node], []), "extending.md", "exec"), GUIDE)

CAREFUL = {"head": "implicit", "action_rule": functools.partial(GUIDE["CVaR"], 0.25)}
EXTENSIONS = {
    "head": ("CartPole-v1", {"head": GUIDE["GaussianHead"]}, {}),
    "action rule": ("CartPole-v1", CAREFUL, {}),
    "loss term": ("CartPole-v1", {"loss_terms": {"reward_loss": GUIDE["PredictReward"]}}, {}),
    "the other three": (
        "Pendulum-v1",
        {"actions_class": GUIDE["FiveTorques"]},
        {"target_mode": GUIDE["Pessimistic"], "batch_source": GUIDE["ClippedRewards"]},
    ),
}


def exported_actions(model, observations, folder):
    model.export_onnx(folder / "agent.onnx")
    return onnxruntime.InferenceSession(folder / "agent.onnx").run(["action"], {"observation": observations})[0]


@pytest.mark.parametrize("name", EXTENSIONS)
def test_an_extension_trains_compiled_saves_loads_and_exports(name, tmp_path, traced_only):
    env, policy_kwargs, options = EXTENSIONS[name]
    options = options | {"policy_kwargs": policy_kwargs | {"net_arch": [16, 16]}, "learning_starts": 40}
    fast, eager = (build(DoubleDQN, env, compile_update=flag, **options).learn(100) for flag in (True, False))
    assert fast.is_compiled
    th.testing.assert_close(fast.policy.state_dict(), eager.policy.state_dict(), rtol=1e-3, atol=2e-5)

    observations = np.random.default_rng(0).normal(0, 9, (200, *fast.observation_space.shape)).astype(np.float32)
    balanced(fast, observations)
    fast.save(tmp_path / "model")
    loaded = DoubleDQN.load(tmp_path / "model", gym.make(env), compile_update=False, device="cpu")
    th.testing.assert_close(loaded.policy.state_dict(), fast.policy.state_dict(), rtol=0, atol=0)
    actions = fast.predict(observations, deterministic=True)[0]
    assert len(np.unique(actions)) > 1
    np.testing.assert_array_equal(exported_actions(loaded, observations, tmp_path), actions)
    assert loaded.learn(60)._n_updates > fast._n_updates


class Gamble(gym.Env):
    """Action 0 pays 1. Action 1 pays 2 on average, and -4 in one case of four."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        reward = 1 if action == 0 else -4 if self.np_random.random() < 0.25 else 4
        return np.ones(1, np.float32), reward, True, False, {}


def gambler(**policy_kwargs):
    options = {"gamma": 0, "learning_starts": 600, "learning_rate": decaying(0.004), "batch_size": 128}
    model = build(DoubleDQN, Gamble(), policy_kwargs=policy_kwargs | {"net_arch": [32, 32]}, **options)
    return model.learn(600).learn_offline(600)


def test_cvar_declines_a_gamble_with_the_better_mean_in_acting_predicting_and_the_export(tmp_path):
    model, state = gambler(**CAREFUL), np.ones((1, 1), np.float32)
    stored = model.replay_buffer
    assert_near(model.q_values(state), [[1, stored.rewards[:600][stored.actions[:600, :, 0] == 1].mean()]], atol=0.4)
    assert model.predict(state, deterministic=True)[0] == exported_actions(model, state, tmp_path) == 0
    model.learning_starts, model.gradient_steps, model.exploration_schedule = 0, 0, lambda _: 0
    # Acting ranks by eight random quantiles, which now and then miss the bad outcome.
    assert model.learn(100).replay_buffer.actions[600:700].mean() < 0.4


def test_a_head_of_the_users_learns_its_moments():
    support, _ = gambler(head=GUIDE["GaussianHead"]).return_distribution(np.ones(1, np.float32))
    assert_near(support.mean(1), [1, 2], atol=0.4)
    assert_near(np.diff(support[1]) / 2, [12**0.5], atol=0.4)


def test_the_target_takes_the_action_that_the_rule_ranks_highest():
    kwargs = {"head": "quantile", "n_quantiles": 4, "net_arch": [], "action_rule": CAREFUL["action_rule"]}
    model = build(DoubleDQN, blank_env(2, 2), target_mode="target", policy_kwargs=kwargs)
    set_table(model.q_net_target, [[[0.0] * 4] * 2, [[1, 1, 1, 1], [-4, 4, 4, 4]]])
    batch = one_step_batch([0], [0], [0], [1], [1])
    assert objective_of(model, batch).histograms["target"] == 1
    model.policy.action_rule.share = 1
    assert objective_of(model, batch).histograms["target"] == 2


class Lowest(ActionRule):
    def rank(self, head, outputs):
        return -head.mean(outputs)

    def explore(self, best, observations, actions, epsilon, rng, episode_starts):
        return np.zeros((1, actions.n), np.float32)


def test_a_rule_steers_the_search_of_box_actions_and_explores_after_the_warm_up():
    env, observation = tasks.task(QTOpt), np.full(4, 50, np.float32)
    plain, lowest = tasks.build(QTOpt), tasks.build(QTOpt, env, policy_kwargs={"action_rule": Lowest})
    assert tasks.values(lowest, observation) < tasks.values(plain, observation)
    lowest.learn(12)
    assert [step[1].tolist() == [0, 2.5] for step in env.steps] == [False] * 8 + [True] * 4


class TowardsOne(LossTerm):
    def __init__(self, policy):
        super().__init__()
        self.number = th.nn.Parameter(th.zeros(()))

    def forward(self, step):
        return (self.number - 1).square().expand(step.batch.actions.shape[:-1].numel())


@pytest.mark.parametrize("agent", [Rainbow, QTOpt, PCL, CLearning])
def test_every_family_trains_and_logs_a_terms_own_weights(agent):
    terms = {"towards_one": f"{__name__}.TowardsOne"}
    model = tasks.build(agent, learning_rate=0.1, policy_kwargs={"loss_terms": terms}).learn(20)
    assert model.policy.loss_terms["towards_one"].number.item() == pytest.approx(0.3, abs=0.03)
    assert model.logger.name_to_value["train/towards_one"] > 0


class Cubic(LossTerm):
    def forward(self, step):
        return (step.q - step.target.mean).abs() ** 3


def test_a_term_named_loss_replaces_the_agents_own_and_sets_the_priorities():
    options = {"prioritized_replay": True, "priority_alpha": 1, "learning_rate": 0, "gamma": 0}
    env = blank_env(1, 1)
    model = build(DoubleDQN, env, policy_kwargs={"net_arch": [], "loss_terms": {"loss": Cubic}}, **options)
    set_table(model.q_net, [[2.0]])
    model.load_dataset(env.every_step())
    assert model.learn_offline(1).logger.name_to_value["train/loss"] == 8
    assert_near(model.replay_buffer.priorities.leaves[0], 8)


class Reduced(LossTerm):
    def forward(self, step):
        return step.q.mean()


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        ({"loss_terms": {"mean": Reduced}}, "'mean' must return one value a sample"),
        ({"loss_terms": [Reduced]}, "loss_terms must be a dict"),
        ({"action_rule": ActionRule()}, "takes a class, not an instance"),
        ({"head": dict}, "head must make a Head"),
        ({"head": "gaussian"}, "head must be one of 'scalar'"),
        ({"head": GUIDE["GaussianHead"], "n_atoms": 3}, "n_atoms means nothing"),
    ],
)
def test_a_misfit_extension_is_explained(policy_kwargs, message):
    with pytest.raises(ValueError, match=message):
        tasks.build(DoubleDQN, policy_kwargs=policy_kwargs).learn(12)
