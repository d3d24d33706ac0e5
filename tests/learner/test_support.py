"""Offline learning keeps to the actions that a log supports."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_qext import C51, DQN, PCL, DoubleDQN, NoisyDQN, QTOpt, Rainbow, SeparateChoices
from sb3_qext.learner.q import support
from tests.contract.tasks import Task, build, episodes, every_q_learner, task, weights
from tests.dqn.tables import assert_near
from tests.dqn.test_choices import flat
from tests.learner.test_compiled import assert_same_weights

STATES = spaces.Discrete(2)


class OwnPolicy(DQNPolicy):
    pass


def one_step_log(states, actions, rewards):
    return [
        {"observations": [state, state], "actions": [action], "rewards": [reward], "terminations": [True]}
        for state, action, reward in zip(states, actions, rewards, strict=True)
    ]


def learned(agent, action_space, log, policy="MlpPolicy", observations=STATES, n_updates=120, **options):
    options = {"learning_rate": 1e-2, "batch_size": 64, "gamma": 0, "seed": 0, "device": "cpu"} | options
    options["policy_kwargs"] = {"net_arch": [32]} | options.get("policy_kwargs", {})
    model = agent(policy, Task(observations, action_space), **options)
    model.load_dataset(log)
    return model.learn_offline(n_updates)


def best(model):
    return np.array(list(map(flat, model.predict(np.arange(2), deterministic=True)[0])))


# In each state, two of five actions are logged, and both lose. Any other looks better, since nothing says otherwise.
NARROW = one_step_log([0, 0, 1, 1] * 11, [0, 1, 2, 3] * 11, [-5, -4, -4, -5] * 11)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        *((agent, {}) for agent in (DQN, DoubleDQN, NoisyDQN, C51, Rainbow)),
        (DoubleDQN, {"policy_kwargs": {"head": "quantile", "n_quantiles": 4}}),
        (DoubleDQN, {"policy_kwargs": {"head": "implicit"}}),
        (DQN, {"policy": OwnPolicy}),
    ],
)
def test_the_best_logged_action_is_chosen(agent, options):
    assert best(learned(agent, spaces.Discrete(5), NARROW, **options)).tolist() == [[1], [2]]


def test_no_conservatism_sets_no_limit_and_adds_no_weights():
    model = learned(DQN, spaces.Discrete(5), NARROW, conservatism=0)
    assert model.policy.support is None and not model.policy.loss_terms
    assert best(model)[0] > 1


@pytest.mark.parametrize("target_mode", ["online", "target", "double", "munchausen"])
def test_targets_value_only_supported_actions(target_mode):
    log = [{"observations": [0, 1, 1], "actions": [0, 2], "rewards": [-1, -4], "terminations": [False, True]}] * 21
    model = learned(DQN, spaces.Discrete(5), log, gamma=0.5, target_update_interval=4, target_mode=target_mode)
    assert model.q_values(0)[0] == pytest.approx(-3, abs=0.1)


@pytest.mark.parametrize(("conservatism", "action"), [(1, 1), (20, 0)])
def test_a_rare_better_action_is_taken_unless_conservatism_is_high(conservatism, action):
    log = one_step_log([0, 1] * 69, [0, 0, 0, 0, 1, 1] * 23, [0, 0, 0, 0, 1, 1] * 23)
    assert best(learned(DoubleDQN, spaces.Discrete(2), log, conservatism=conservatism)).tolist() == [[action]] * 2


def test_each_of_several_choices_keeps_to_its_own_support():
    log = one_step_log([0, 0, 1] * 11, [[0, 2, 1], [1, 2, 1], [2, 0, 0]] * 11, [-5, -4, -5] * 11)
    model = learned(DQN, spaces.MultiDiscrete([3, 3, 2]), log, policy_kwargs={"actions_class": SeparateChoices})
    assert best(model).tolist() == [[1, 2, 1], [2, 0, 0]]


def test_where_no_logged_action_is_legal_a_legal_one_is_chosen():
    model = learned(DoubleDQN, spaces.Discrete(5), NARROW)
    assert model.predict(0, deterministic=True, action_masks=[1, 0, 1, 1, 1])[0] == 0
    assert model.predict(0, deterministic=True, action_masks=[0, 0, 0, 0, 1])[0] == 4


def test_random_actions_that_are_learned_by_heart_stay_supported():
    rng, states = np.random.default_rng(0), spaces.Box(-9, 9, (30,))
    log = one_step_log(rng.normal(size=(300, 30)), rng.integers(4, size=300), np.zeros(300))
    model = learned(DoubleDQN, spaces.Discrete(4), log, observations=states, n_updates=250)
    state = model.q_net.encode({"": th.tensor(np.array([each["observations"][0] for each in log]))})
    logged = th.tensor([each["actions"][0] for each in log])
    assert (model.policy.support.layers(state.features).argmax(1) == logged).float().mean() > 0.85
    assert model.q_net.allowed(state).float().mean() > 0.95


@pytest.mark.parametrize(("agent", "proposal"), [(QTOpt, False), (QTOpt, True), (PCL, False)])
@pytest.mark.parametrize(("low", "high", "expected"), [(4.9, 5.1, 5), (0, 10, 10)], ids=["narrow", "uniform"])
def test_amounts_rise_only_as_far_as_the_log_has_tried(agent, proposal, low, high, expected):
    amounts = np.random.default_rng(0).uniform(low, high, (300, 1))
    log = one_step_log([0, 1] * 150, amounts, amounts[:, 0])
    model = learned(agent, spaces.Box(0, 10, (1,)), log, n_updates=200, n_steps=1, policy_kwargs={"proposal": proposal})
    assert_near(best(model), [[expected]] * 2, atol=0.4)


@pytest.mark.parametrize("proposal", [False, True])
def test_the_gap_between_two_modes_is_not_supported(proposal):
    amounts = np.random.default_rng(0).choice([1.0, 9.0], (300, 1))
    log = one_step_log([0, 1] * 150, amounts, np.zeros(300))
    model = learned(QTOpt, spaces.Box(0, 10, (1,)), log, n_updates=250, policy_kwargs={"proposal": proposal})
    assert_near(np.abs(best(model) - 5), [[4], [4]], atol=0.9)


def test_luck_in_a_last_reward_does_not_keep_the_policy_to_the_log():
    rng = np.random.default_rng(0)
    actions = (rng.random(3_000) < 0.2).astype(int)
    log = one_step_log([0, 1] * 1_500, actions, rng.random(3_000) < 0.3 + 0.5 * actions)
    assert best(learned(DoubleDQN, spaces.Discrete(2), log, gamma=0.99)).tolist() == [[1], [1]]


@pytest.mark.parametrize(("options", "n_steps"), [({}, 3), ({"conservatism": 0}, 1), ({"n_steps": 1}, 1)])
def test_with_a_proposal_a_cautious_target_sums_three_rewards(options, n_steps):
    model = learned(QTOpt, spaces.Box(0, 1, (3,)), one_step_log([0], [[0, 0, 0]], [1]), n_updates=1, **options)
    assert model._execution.update.source.needs.n_steps == n_steps


def test_no_target_exceeds_what_the_logged_rewards_can_add_up_to():
    log = [{"observations": [0, 1], "actions": [0], "rewards": [2], "terminations": [False]}] * 9
    model = learned(DQN, spaces.Discrete(2), log, gamma=0.5, n_updates=0)
    with th.no_grad():
        model.q_net_target.output_layers()[0].bias.fill_(1_000)
    assert model.learn_offline(120).q_values(0)[0] == pytest.approx(4, abs=0.1)


def test_a_part_of_the_weights_or_a_new_network_leaves_the_support_in_place():
    model = learned(DQN, spaces.Discrete(5), NARROW)
    part = {name: each for name, each in model.policy.state_dict().items() if name.startswith("q_net.")}
    model.set_parameters({"policy": part}, exact_match=False)
    assert best(model).tolist() == [[1], [2]]
    model.q_net = model.policy.make_q_net()
    assert model.learn_offline(1).q_net.support is model.policy.support is not None


def test_loading_takes_another_conservatism(tmp_path):
    learned(DQN, spaces.Discrete(5), NARROW, n_updates=1).save(tmp_path / "model")
    assert DQN.load(tmp_path / "model", conservatism=5).policy.support.strength == 5
    assert DQN.load(tmp_path / "model", conservatism=0).policy.support is None


def test_a_policy_that_would_escape_the_support_is_refused(tmp_path):
    class OwnPredict(DQNPolicy):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    with pytest.raises(ValueError, match="conservatism=0"):
        learned(DQN, spaces.Discrete(5), NARROW, OwnPredict)
    with pytest.raises(ValueError, match=r"Use model\.save"):
        learned(DQN, spaces.Discrete(5), NARROW, OwnPolicy, n_updates=1).policy.save(tmp_path / "policy")


def test_choices_with_amounts_keep_to_the_log():
    log = one_step_log([0, 1] * 21, [(2, [3.0]), (0, [7.0])] * 21, [-1, -2] * 21)
    model = learned(QTOpt, spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 10, (1,))]), log, n_updates=200)
    assert_near(best(model), [[2, 3], [0, 7]], atol=0.4)


def test_files_copies_and_the_export_keep_the_support(tmp_path):
    model = learned(DQN, spaces.Discrete(5), NARROW)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    model.export_onnx(tmp_path / "policy.onnx")
    fresh = learned(DQN, spaces.Discrete(5), NARROW, n_updates=0, conservatism=0)
    without = copy.deepcopy(fresh.get_parameters())
    fresh.set_parameters(tmp_path / "model")
    for each in (
        DQN.load(tmp_path / "model"),
        type(model.policy).load(tmp_path / "policy"),
        copy.deepcopy(model),
        fresh,
    ):
        assert best(each).tolist() == [[1], [2]]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observation": np.arange(2)})[0].tolist() == [1, 2]
    model.set_parameters(without)
    assert model.policy.support is None


@every_q_learner
def test_the_support_fades_online_and_is_then_removed(agent, monkeypatch):
    monkeypatch.setattr(support, "_FADING_STEPS", 100)
    model = build(agent, train_freq=64)
    n_weights = len(weights(model))
    model.load_dataset(episodes(task(agent), 4))
    model.learn_offline(4).learn(64)
    assert model.policy.support.strength == pytest.approx(np.exp(-2.56))
    model.learn(320)
    assert model.policy.support is model.q_net_target.support is None and len(weights(model)) == n_weights
    assert (
        {*model.policy.optimizer.state}
        <= {*model.policy.optimizer.param_groups[0]["params"]}
        <= {*model.policy.parameters()}
    )


@pytest.mark.usefixtures("traced_only")
def test_traced_and_eager_runs_agree():
    def run(compiled):
        model = build(Rainbow, compile_update=compiled)
        model.load_dataset(episodes(task(Rainbow), 4))
        assert model.learn_offline(4).learn(24).is_compiled == compiled
        return model

    assert_same_weights(run(True), run(False))
