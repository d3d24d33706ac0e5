import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import C51, DQN, Cell, DoubleDQN, LossTerm, NoisyDQN, QTOpt, Rainbow, SequenceSource, record_dataset
from sb3_qext.core.observations import RECALL, WHOLE
from tests.contract.tasks import observation_space
from tests.learner.memory.walks import (
    VECTOR,
    MaskedWalk,
    Walk,
    action_at,
    draw,
    observation_at,
    recurrent,
    state_after,
    state_before,
    walks,
)
from tests.learner.test_compiled import assert_equals_eager

THREE = spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (1, 20, 20), np.uint8)


class Elman(Cell):
    def __init__(self, n_inputs, width):
        super().__init__(n_inputs, width)
        self.layer = th.nn.Linear(n_inputs + width, width)

    def step(self, inputs, state):
        state = self.layer(th.cat([inputs, state], 1)).tanh()
        return state, state


def logged(**options):
    """A log, and then online steps that have gone round their part of the buffer."""
    model = recurrent(buffer_size=30, **options)
    model.load_dataset(record_dataset(model, Walk(VECTOR, model.action_space), 30, random_share=0.5, seed=0))
    return model.learn_offline(2)


AGENTS = {
    "plain": lambda **kw: recurrent(DQN, **kw),
    "scaled": lambda **kw: recurrent(env=VecNormalize(walks(THREE)), **kw),
    "noisy": lambda **kw: recurrent(NoisyDQN, n_steps=3, **kw),
    "categorical": lambda **kw: recurrent(C51, walks(THREE, kind=MaskedWalk), target_mode="munchausen", **kw),
    "dueling": lambda **kw: recurrent(Rainbow, n_steps=3, buffer_size=20, **kw),
    "quantile": lambda **kw: recurrent(network={"head": "quantile", "n_quantiles": 5}, **kw),
    "implicit": lambda **kw: recurrent(network={"head": "implicit"}, **kw),
    "lstm": lambda **kw: recurrent(network={"cell": "lstm"}, n_steps=2, **kw),
    "own cell": lambda **kw: recurrent(network={"cell": Elman}, **kw),
    "choices": lambda **kw: recurrent(env=walks(spaces.MultiDiscrete([5, 5, 4])), **kw),
    "images": lambda **kw: recurrent(
        env=walks(THREE, IMAGE), policy="CnnLstmPolicy", network={"random_shift": 1}, optimize_memory_usage=True, **kw
    ),
    "dict": lambda **kw: recurrent(
        env=walks(THREE, spaces.Dict(a=VECTOR, b=observation_space("discrete"))), policy="MultiInputLstmPolicy", **kw
    ),
    "search": lambda **kw: recurrent(QTOpt, walks(spaces.Box(0, 4, (1,))), target_mode="clipped", **kw),
    "proposal": lambda **kw: recurrent(QTOpt, mixed_precision=False, **kw),
    "mixed": lambda **kw: recurrent(QTOpt, walks(spaces.Tuple([THREE, spaces.Box(0, 4, (1,))])), **kw),
    "logged": logged,
}


@pytest.mark.parametrize("name", AGENTS)
def test_the_training_pass_has_the_q_values_of_stepping_through_each_episode(name):
    model = AGENTS[name]().learn(48)
    batch, network, store = draw(model, 4), model.q_net, model.replay_buffer.store
    with th.no_grad():
        states = [network.encode(each) for each in (batch.observations, batch.next_observations)]
        values, next_values = (network.head.mean(network.score(state, batch.actions)) for state in states)
    differences = []
    for row in batch.weights.nonzero()[:, 0]:
        slot = batch.slots[row]
        last, action = store.later(slot, batch.valid[row].sum() - 1), action_at(model, slot)
        observation, successor = observation_at(model, slot)[0], observation_at(model, last, successor=True)[0]
        stepped = model.q_values(observation, action, state_before(model, slot))
        np.testing.assert_allclose(values[row], stepped[0], rtol=1e-4, atol=1e-5)
        stepped = model.q_values(successor, action, state_after(model, last))
        np.testing.assert_allclose(next_values[row], stepped[0], rtol=1e-4, atol=1e-5)
        differences.append(abs(stepped - model.q_values(successor, action)))
    assert np.max(differences) > 1e-3  # so the past does matter


def test_a_sequence_is_seen_from_its_burn_in_on_and_never_beyond_its_episode():
    model = recurrent(network={"burn_in": 2}, n_steps=2, buffer_size=60, gradient_steps=0).learn(90)
    batch, store = draw(model, 200), model.replay_buffer.store
    history, slots, weights = batch.observations[RECALL].history, batch.slots.view(200, 4), batch.weights.view(200, 4)
    n_before = store.preceding(slots[:, 0], 3)
    assert set(n_before.tolist()) == {0, 1, 2, 3}
    for number, (start, before) in enumerate(zip(slots[:, 0], n_before.tolist(), strict=True)):
        first = store.later(start, -min(before, 2))
        episode = store.later(first, th.arange(store.remaining(first[None]).item()))
        states = th.cat([store.read(episode)[WHOLE], store.read(episode[-1:], successor=True)[WHOLE]])
        assert history.observations[WHOLE][:, number].equal(states[th.arange(8).clamp(max=len(episode))])
        assert history.has_past[:, number, 0].tolist() == [before > 2] + [True] * 7
        trained = slots[number][weights[number] > 0]
        assert trained.equal(episode[min(before, 2) :][: len(trained)])


def test_every_stored_step_has_the_same_expected_weight():
    model = recurrent(gradient_steps=0).learn(40)
    batch = draw(model, 40_000)
    shares = th.zeros(40).index_add_(0, batch.slots, batch.weights) / len(batch.slots)
    th.testing.assert_close(shares, th.full((40,), 1 / 40), rtol=0.1, atol=0)


def test_padding_counts_neither_in_the_logs_nor_in_the_scale_of_values():
    model = recurrent(gamma=0, gradient_steps=0).learn(40)
    buffer = model.replay_buffer
    buffer.rewards[:20] = buffer.dones[:20]  # the last steps are those that padding repeats
    share = buffer.stored_rewards().mean()
    model.train(1, batch_size=20_000)
    assert model.logger.name_to_value["train/target_mean"] == pytest.approx(share, abs=0.01)
    assert model.q_net.head.target_mean.item() == pytest.approx(share, abs=0.03)
    assert model.q_net.head.target_variance.item() == pytest.approx(share * (1 - share), abs=0.03)


def test_each_trained_step_gets_a_priority_of_its_own():
    model = recurrent(prioritized_replay=True, gradient_steps=0).learn(40)
    model.train(60)
    assert len(model.replay_buffer.priorities.leaves[:40].unique()) == 40


def test_the_frames_of_a_sequence_are_shifted_alike():
    model = AGENTS["images"](gradient_steps=0).learn(20)
    observations = draw(model).observations
    frames = observations[RECALL].history.observations[WHOLE]
    frames[:] = frames[0, 0].clone()
    shifted = model.policy.augment(observations, model._generators.draws("training"))[RECALL].history.observations
    assert (shifted[WHOLE] == shifted[WHOLE][0]).all()
    assert len(shifted[WHOLE][0].unique(dim=0)) > 1


def test_a_users_term_and_source_see_one_row_for_each_step():
    class Doubled(SequenceSource):
        def draw(self, draws, batch_size=None):
            batch = super().draw(draws, batch_size)
            return batch._replace(fields=batch.fields | {"doubled": 2 * batch.returns})

    class Regression(LossTerm):
        def forward(self, step):
            assert step.observations[WHOLE].shape == (16, 3)
            return (step.q - step.batch.fields["doubled"]).square()

    model = recurrent(network={"loss_terms": {"regression": Regression}}, batch_source=Doubled).learn(24)
    assert model.logger.name_to_value["train/regression"] > 0


@pytest.mark.parametrize("name", ["categorical", "lstm", "images", "proposal", "logged"])
def test_an_update_traces_to_the_eager_result(name, traced_only):
    assert_equals_eager(lambda **kw: AGENTS[name](**kw | {"train_freq": 16}), "cpu", True)


@pytest.mark.parametrize(("cell", "mode"), [("hgru", "compiled"), ("lstm", "eager")])
def test_a_long_run_is_compiled_unless_its_cell_is_a_loop(cell, mode):
    model = recurrent(network={"cell": cell}, compile_update="auto")
    model._plan(1_000_000)
    assert model._execution.mode == mode


class Cue(Walk):
    """Only the first observation tells which action the last step pays for."""

    def __init__(self):
        super().__init__(THREE, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), 4
        return self.cue, {}

    def step(self, action):
        self.left -= 1
        return 2, float(not self.left and action == self.cue), not self.left, False, {}


def test_an_agent_learns_to_remember_a_cue():
    sizes = {"sequence_length": 4, "burn_in": 4, "net_arch": [32]}
    model = DoubleDQN("MlpLstmPolicy", Cue(), learning_starts=200, train_freq=4, policy_kwargs=sizes, seed=0).learn(800)
    assert evaluate_policy(model, Monitor(Cue()), 20)[0] == 1
