"""The learned proposal, the twin critics, and the defaults that come with them."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces

from sb3_qext import PCL, DoubleDQN, JitteredActions, QTOpt
from sb3_qext.core.actions import BoxActions
from sb3_qext.core.draws import Draws
from sb3_qext.qtopt.proposal import Proposal, smoothed
from tests.contract.tasks import build, episodes, task
from tests.dqn.tables import assert_near
from tests.dqn.test_choices import flat
from tests.learner.test_compiled import assert_same_weights
from tests.qtopt.boxes import spaces_only

PROPOSAL = {"proposal": True, "net_arch": [8]}


def draws():
    return Draws(th.Generator().manual_seed(0), th.device("cpu"))


def box(n):
    return spaces.Box(-1, 1, (n,))


@pytest.mark.parametrize(
    ("space", "given", "proposes", "n_samples"),
    [
        (box(2), {}, False, 32),
        (box(3), {}, True, 1),
        (box(3), {"proposal": False}, False, 32),
        (box(1), {"proposal": True}, True, 1),
        (box(3), {"cem_iterations": 3}, True, 32),
        (box(3), {"action_sampler": lambda observations, uniforms: uniforms}, False, 32),
        (spaces.Tuple([box(2), box(1)]), {}, True, 1),
        (spaces.Tuple([spaces.Discrete(9), box(2)]), {}, False, 32),
        (spaces.Tuple([spaces.Discrete(2), box(2), box(1)]), {}, True, 32),
    ],
)
def test_the_defaults_follow_the_number_of_amounts_and_survive_saving(space, given, proposes, n_samples, tmp_path):
    model = QTOpt("MlpPolicy", spaces_only(2, space), policy_kwargs=given, device="cpu")
    model.save(tmp_path / "model")
    for each in (model, QTOpt.load(tmp_path / "model")):
        assert (each.q_net.proposal is not None) == each.mixed_precision == proposes
        assert (each.policy.search.n_samples, each.batch_size) == (n_samples, 256 if proposes else 64)


def test_a_schedule_of_epsilon_keeps_the_noise_around_a_proposal():
    model = QTOpt("MlpPolicy", spaces_only(2, box(3)), exploration_fraction=0.1, device="cpu")
    assert isinstance(model.policy.action_rule, JitteredActions)


def test_the_candidates_lead_from_the_proposal_to_the_others():
    proposal = Proposal(2, 1)
    with th.no_grad():
        proposal[-1].weight.zero_()
        proposal[-1].bias.fill_(np.arctanh(0.5))
        candidates = proposal.candidates(th.ones(1, 2), th.tensor([[[-1.0], [-0.3], [-1.0]]]))
    assert_near(candidates.flatten(), [0.5, 0.3, -1])


def test_smoothing_is_limited_and_stays_in_the_box():
    points = smoothed(th.tensor([0.0, 1.0]).expand(2_000, 2), draws())
    assert_near(th.stack(points.aminmax(dim=0)), [[-0.3, 0.7], [0.3, 1]])


def test_a_target_takes_the_smaller_twin_and_q_values_the_first():
    model = build(QTOpt, policy_kwargs=PROPOSAL | {"normalize_values": False})
    critic, observations = model.q_net, {"": th.zeros(1, 4)}
    for first, second in [(2.0, 5.0), (2.0, -1.0)]:
        with th.no_grad():
            for (layer,), value in zip(critic.all_output_layers(), (first, second), strict=True):
                layer.weight.zero_()
                layer.bias.fill_(value)
        assert critic.target_score(critic.encode(observations), th.zeros(1, 2)).item() == min(first, second)
        assert model.q_values(np.zeros(4), [0, 2]) == first


def test_a_new_unit_keeps_both_twins_values():
    critic = build(QTOpt, policy_kwargs=PROPOSAL).learn(12).q_net
    state, actions = critic.encode({"": th.full((3, 4), 50.0)}), th.zeros(3, 2)

    def values():
        return critic.head.mean(th.cat([critic.score(state, actions), critic.twin_score(state, actions)]))

    with th.no_grad():
        before = values()
        critic.head.refit(-7.0, 0.3, *critic.all_output_layers())
        assert_near(values(), before, atol=1e-3)


def test_the_proposals_loss_leaves_the_critics_gradients_alone():
    def gradients(without):
        model = build(QTOpt, learning_rate=0, max_grad_norm=np.inf, policy_kwargs=PROPOSAL).learn(8)
        terms = {name: term for name, term in model._loss_terms().items() if name != without}
        model._loss_terms = lambda: terms
        model.train(1)
        return {name: each.grad for name, each in model.q_net.named_parameters() if each.grad is not None}

    whole, critics = gradients(None), gradients("proposal_loss")
    assert {name.partition(".")[0] for name in whole.keys() - critics.keys()} == {"proposal"}
    assert all(th.equal(whole[name], critics[name]) for name in critics)


class Target(gym.Env):
    """One step, which pays more the nearer each of eight amounts is to the state's own. A first choice must be 1."""

    observation_space = spaces.Discrete(2)
    best = np.array([np.linspace(1, 9, 8), np.linspace(8, 3, 8)])

    def __init__(self, mixed):
        amounts = spaces.Box(0, 10, (8,))
        self.action_space = spaces.Tuple([spaces.Discrete(2), amounts]) if mixed else amounts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state, {}

    def step(self, action):
        choice, amounts = action if isinstance(action, tuple) else (1, action)
        return self.state, float(10 * choice - np.abs(amounts - self.best[self.state]).sum()), True, False, {}


@pytest.mark.parametrize(("agent", "mixed"), [(QTOpt, False), (PCL, False), (QTOpt, True)])
def test_a_proposal_finds_the_best_of_eight_amounts(agent, mixed):
    options = {"batch_size": 64, "learning_rate": 3e-3, "n_steps": 1, "policy_kwargs": {"net_arch": [48, 48]}}
    model = agent("auto", Target(mixed), gamma=0, seed=0, learning_starts=1_500, **options).learn(2_300)
    found = np.array(list(map(flat, model.predict(np.arange(2), deterministic=True)[0])))
    assert np.abs(found[:, -8:] - Target.best).mean() < 0.8  # the best of 32 uniform candidates is 1.7 away
    assert not mixed or found[:, 0].tolist() == [1, 1]


def test_jitter_follows_epsilon_and_stays_in_the_box():
    def explore(epsilon):
        best = np.tile(np.float32([0, 1]), (4_000, 1))
        return JitteredActions().explore(lambda _: best, {}, BoxActions(box(2)), epsilon, np.random.default_rng(0))

    assert explore(0).std(0).tolist() == [0, 0]
    assert explore(0.08)[:, 0].std() == pytest.approx(0.2, rel=0.05)
    assert (explore(1).dtype, np.abs(explore(1)).max()) == (np.float32, 1)
    with pytest.raises(ValueError, match="actions are choices"):
        build(DoubleDQN, policy_kwargs={"action_rule": JitteredActions}).learn(20)


@pytest.mark.parametrize("agent", [QTOpt, PCL])
@pytest.mark.usefixtures("traced_only")
def test_traced_and_eager_runs_agree_offline_and_online(agent):
    def run(compiled):
        model = build(agent, compile_update=compiled, policy_kwargs=PROPOSAL)
        model.load_dataset(episodes(task(agent), 4))
        assert model.learn_offline(4).learn(24).is_compiled == compiled
        return model

    assert_same_weights(run(True), run(False))


def test_the_export_follows_the_proposal(tmp_path):
    model = QTOpt("MlpPolicy", spaces_only(4, spaces.Box(-2, 5, (3,))), seed=0, device="cpu")
    observations = draws().normal(9, 4).numpy()
    model.export_onnx(tmp_path / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"observation": observations})
    assert_near(actions, model.predict(observations, deterministic=True)[0])
    assert actions.std(0).min() > 0.01
