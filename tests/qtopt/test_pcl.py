import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_qext import PCL
from tests.dqn.tables import assert_near, build, draws, episode, objective_of, source_of
from tests.qtopt.boxes import spaces_only

GAMMA = 0.5
CANDIDATES = th.tensor([[-1.0], [0], [1]])


def fixed_candidates(observations, uniforms):
    return CANDIDATES[th.arange(uniforms.shape[1]) % 3].expand_as(uniforms)


class Case:
    """A batch from episodes that end both ways, and are shorter and longer than a window, with the slow maths."""

    def __init__(self, lengths=((1, True), (2, False), (6, True), (6, False), (4, True), (1, False)), **options):
        policy_kwargs = {"net_arch": [8], "target_action_samples": 3, "action_sampler": fixed_candidates}
        options = {"n_steps": 4, "gamma": GAMMA, "loss": "mse", "policy_kwargs": policy_kwargs} | options
        self.model = model = build(PCL, spaces_only(2, spaces.Box(-1, 1, (1,))), **options)
        for parameter in model.q_net_target.parameters():
            parameter.add_(0.3 * draws(len(parameter)).normal(*parameter.shape))
        rng = np.random.default_rng(0)
        episodes = [
            episode(rng.normal(size=(n + 1, 2)), rng.uniform(-1, 1, (n, 1)), rng.normal(size=n), terminated)
            for n, terminated in lengths
        ]
        self.steps = [(each, t) for each in episodes for t in range(len(each["rewards"]))]
        model.load_dataset(episodes)
        self.sampler = source_of(model, 400)

    def batch(self, starts=None):
        """By default one window from each stored step, which is what uniform starts give on average."""
        drawn = self.sampler.draw_now()
        rows = [drawn.slots.tolist().index(start) for start in starts or range(len(self.steps))]
        return drawn.map(lambda tensor: tensor[rows] if len(tensor) == 400 else tensor)

    def run(self, starts=None):
        """The learner's losses, and its targets by window and position."""
        batch, seen = self.batch(starts), []
        self.model.loss = lambda q, target: seen.append(target) or (q - target).square()
        return objective_of(self.model, batch), seen[0].view(batch.valid.shape)

    def windows(self):
        for each, start in self.steps:
            yield each, range(start, min(start + self.model.n_steps, len(each["rewards"])))

    def q(self, each, t):
        return self.model.q_net(th.tensor(each["observations"][[t]]), th.tensor(each["actions"][[t]]).float())[0]

    @th.no_grad()
    def v(self, each, t):
        if t == len(each["rewards"]) and each["terminations"][-1]:
            return 0
        states = th.tensor(each["observations"][[t] * 3])
        return self.model.q_net_target(states, CANDIDATES)[self.model.q_net(states, CANDIDATES).argmax()]

    def n_step_return(self, each, t, stop):
        rewards = sum(GAMMA ** (i - t) * each["rewards"][i] for i in range(t, stop))
        return th.tensor(rewards).float() + GAMMA ** (stop - t) * self.v(each, stop)

    def assert_targets(self, expected):
        for targets, (each, window) in zip(self.run()[1], self.windows(), strict=True):
            assert_near(targets[: len(window)], th.stack([expected(each, t, window.stop) for t in window]))


def test_one_step_windows_are_q_learning():
    case = Case(n_steps=1)
    case.assert_targets(lambda each, t, _: th.as_tensor(each["rewards"][t] + GAMMA * case.v(each, t + 1)).float())


def test_without_correction_the_target_is_the_n_step_return():
    case = Case(correction_coef=0)
    case.assert_targets(case.n_step_return)


def test_without_correction_a_window_that_covers_the_episode_is_monte_carlo():
    case = Case([(3, True), (6, True)], correction_coef=0, n_steps=7)
    case.assert_targets(lambda each, t, _: th.tensor(np.polyval(each["rewards"][t:][::-1], GAMMA)))


def test_with_full_correction_the_path_error_is_the_discounted_sum_of_td_errors():
    case = Case()

    def expected(each, t, stop):
        errors = [each["rewards"][i].item() + GAMMA * case.v(each, i + 1) - case.q(each, i) for i in range(t, stop)]
        return case.q(each, t) + sum(GAMMA**i * error for i, error in enumerate(errors))

    case.assert_targets(expected)


@pytest.mark.parametrize("detach", [False, True])
def test_losses_priorities_and_gradients_equal_a_slow_loop(detach):
    case = Case(correction_coef=0.7, detach_advantages=detach)
    expected, priorities = [], []
    for each, window in case.windows():
        errors = []
        for t in window:
            later = sum(GAMMA ** (i - t) * (case.q(each, i) - case.v(each, i)) for i in range(t + 1, window.stop))
            target = case.n_step_return(each, t, window.stop) - 0.7 * later
            errors.append((target.detach() if detach else target) - case.q(each, t))
        expected.append(sum(error**2 / min(t + 1, 4) for t, error in zip(window, errors, strict=True)))
        priorities.append(th.stack(errors).abs().mean())
    losses, parameters = case.run()[0], list(case.model.q_net.parameters())
    assert_near(losses.per_sample, th.stack(expected))
    assert_near(losses.errors, th.stack(priorities))
    ours, slow = (th.autograd.grad(total, parameters) for total in (losses.per_sample.sum(), sum(expected)))
    for gradient, slow_gradient in zip(ours, slow, strict=True):
        assert_near(gradient, slow_gradient, atol=1e-4)


def test_every_step_is_trained_equally_even_in_batches_of_one():
    case = Case([(2, True), (7, False)])
    totals = np.zeros(9 + 4)
    for start in range(9):
        marks = th.zeros(4, requires_grad=True)
        case.model.loss = lambda q, target, marks=marks: marks
        objective_of(case.model, case.batch([start])).per_sample.mean().backward()
        totals[start : start + 4] += marks.grad.numpy()
    assert_near(totals, [1] * 9 + [0] * 4)


def test_the_ramp_raises_the_correction_linearly_inside_the_update():
    ramped = Case(correction_coef=0.8, correction_ramp_steps=10, learning_rate=0, target_update_interval=99)
    ramped.model.conservatism = 0
    for n_updates, coef in [(0, 0), (5, 0.4), (5, 0.8), (5, 0.8)]:
        ramped.model.learn_offline(n_updates)
        assert ramped.model.current_correction_coef == pytest.approx(coef)
        assert_near(ramped.run()[0].per_sample, Case(correction_coef=coef).run()[0].per_sample)


def test_positions_after_an_episodes_end_do_not_count_in_the_scale_of_values():
    model = PCL("MlpPolicy", spaces_only(2, spaces.Box(-1, 1, (1,))), seed=0, conservatism=0)
    model.load_dataset([episode(np.zeros((2, 2)), [[0.0]], [5.0], True)] * 20)  # each window holds one step of four
    model.train(1)
    assert_near(model.q_net.head.target_mean, 5)
    assert_near(model.q_net.head.target_variance, 0)
