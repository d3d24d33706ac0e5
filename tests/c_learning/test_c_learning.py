import copy
import math

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext import CLearning
from sb3_qext.c_learning.losses import classifier_loss
from sb3_qext.replay.goal_buffer import KINDS
from tests.c_learning.goals import Point, Ring, Scripted
from tests.dqn.tables import assert_near, build, decaying, draws, objective_of, source_of

PATH = [[0.01, 0.04], [0.03, 0.0], [0.05, 0.08], [0.02, 0.02]]
FLAT = {"state_dim": 3, "goal_slice": (1, 3)}


either_critic = pytest.mark.parametrize("critic_type", ["contrastive", "classifier"])


def on_ring(ring, length, shares, critic_type="classifier", **options):
    network = {"net_arch": {"pi": [], "qf": [32]}, "critic_type": critic_type}
    options = {"gamma": 0.5, "policy_kwargs": network, "buffer_size": length} | options
    model = build(CLearning, ring, replay_buffer_kwargs={"state_dim": ring.size} | shares, **options)
    model.load_dataset([ring.walk(length)])
    return model


def next_batch(model):
    sampler = source_of(model, model.batch_size)
    return sampler.draw_now()


def test_the_classifier_loss_by_hand():
    rows = {"next": slice(0, 1), "future": slice(1, 2), "random": slice(2, 4)}
    logits = th.tensor([1, 3, 1 / 3, 1]).log()  # the probabilities 1/2, 3/4, 1/4 and 1/2
    came, chance = classifier_loss(logits[:2], logits[2:], rows, th.tensor([2.0, 0]), th.tensor(0.8))
    loss = came.mean() + chance.mean()
    randoms = (math.log(4 / 3) + 0.5 * 0.8 * 2 * math.log(4) + math.log(2)) / 2
    assert_near(loss, 0.5 * 0.2 * math.log(2) + 0.5 * math.log(4 / 3) + randoms)


def test_nothing_is_bootstrapped_after_a_crash():
    model = on_ring(Ring(3, 0.5), 30, {"relabel_next": 0.5, "relabel_future": 0}, batch_size=10, gamma=0.8)
    policy, batch = model.policy, next_batch(model)
    losses = objective_of(model, batch._replace(terminated=th.ones(10, dtype=th.bool))).per_sample
    p = policy.critic(policy.scaler(batch.observations), batch.actions).sigmoid()
    assert_near(losses.mean(), -(0.2 * p[:, :5].log() + (1 - p[:, 5:]).log()).mean(1).sum())


@pytest.mark.parametrize(("n_next", "n_future"), [(5, 0), (3, 2), (0, 4)])
@pytest.mark.parametrize("max_ratio", [1e3, 0.5])
def test_losses_and_gradients_equal_a_slow_loop(n_next, n_future, max_ratio):
    shares = {"relabel_next": n_next / 10, "relabel_future": n_future / 10}
    model = on_ring(Ring(3, 0.5), 30, shares, batch_size=10, gamma=0.8, max_ratio=max_ratio)
    policy, batch = without_spread(model.policy), next_batch(model)
    losses = objective_of(model, batch._replace(rewards=None, discounts=None))

    share, critic_loss, actor_loss, n_random = n_next / (n_next + n_future), 0, 0, 10 - n_next - n_future
    for row in range(10):
        now, then = (policy.scaler({"": each[""][[row]]}) for each in (batch.observations, batch.next_observations))
        w = min(policy.critic_target(then, policy.actor(then, None)).min().exp().item(), max_ratio)
        for p in policy.critic(now, batch.actions[[row]]).sigmoid()[:, 0]:
            if row < n_next:
                critic_loss -= share * 0.2 * p.log() / n_next
            elif row < n_next + n_future:
                critic_loss -= (1 - share) * p.log() / n_future
            else:
                critic_loss -= ((1 - p).log() + share * 0.8 * w * p.log()) / n_random
        actor_loss += slow_actor_loss(policy, now) / 10
    assert (losses.metrics["clipped_share"] > 0) == (max_ratio < 1 and n_next > 0)
    assert_same_losses(policy, losses, critic_loss, actor_loss)


@pytest.mark.parametrize("counts", [(0, 6, 4), (0, 3, 2), (0, 0, 4), (2, 5, 3), (0, 10, 0)])
@pytest.mark.parametrize("max_ratio", [1e3, 0.01])
def test_the_contrastive_losses_and_gradients_equal_a_loop_over_pairs(counts, max_ratio):
    n_original, n_next, n_future = counts
    shares = {f"relabel_{kind}": count / 10 for kind, count in zip(KINDS, counts, strict=False)}
    model = on_ring(Ring(5, 0.5), 30, shares, "contrastive", batch_size=10, gamma=0.8, max_ratio=max_ratio)
    policy, batch = without_spread(model.policy), next_batch(model)
    batch = batch._replace(terminated=th.arange(10) == 4, rewards=None, discounts=None)
    losses = objective_of(model, batch)

    def towards(observations, row, goal_row):
        return policy.scaler({"": th.cat([observations[""][[row], :5], batch.observations[""][[goal_row], 5:]], 1)})

    def logit(critic, observations, action, goal_row):
        achieved, goal = (critic.embed(each)[0] for each in (observations[""][:, :5], goals[[goal_row]]))
        future = critic.forecast(observations, action, achieved)
        return (future.height + goal.height - (th.dist(future.point, goal.point) ** 2 + 1e-3).sqrt())[0]

    goals = policy.scaler(batch.observations)[""][:, 5:]
    kinds = ["original"] * n_original + ["next"] * n_next + ["future"] * n_future + ["random"] * (10 - sum(counts))
    columns = [row for row in range(10) if kinds[row] in ("next", "random")]
    share, critic_loss, actor_loss = n_next / (n_next + n_future), 0, 0
    uniforms = draws().uniform(10)
    for row, kind in enumerate(kinds):
        lender = (row + 1 + int(9 * uniforms[row])) % 10
        assert lender != row
        now, then = (towards(each, row, lender) for each in (batch.observations, batch.next_observations))
        if kind in ("next", "future"):
            weight = share * 0.2 / n_next if kind == "next" else (1 - share) / n_future
            critic_loss -= weight * logit(policy.critic, now, batch.actions[[row]], row).sigmoid().log()
        for other in (others := [column for column in columns if column not in (row, lender)]):
            w = min(logit(policy.critic_target, then, policy.actor(then, None), other).exp().item(), max_ratio)
            p = logit(policy.critic, now, batch.actions[[row]], other).sigmoid()
            critic_loss -= ((1 - p).log() + share * 0.8 * w * (row != 4) * p.log()) / len(others) / 10
        actor_loss += (
            slow_actor_loss(policy, towards(batch.observations, row, row if kind in ("original", "future") else lender))
            / 10
        )
    assert_same_losses(policy, losses, critic_loss, actor_loss)


def without_spread(policy):
    """The actor's samples are then its mean. The target critic is made to differ from the critic."""
    for parameter in policy.critic_target.parameters():
        parameter.add_(0.1 * draws(len(parameter)).normal(*parameter.shape))
    with th.no_grad():
        policy.actor.min_log_std = -20
        policy.actor.layers[-1].bias[1] = -99
    return policy


def slow_actor_loss(policy, observation):
    action = policy.actor(observation, None)
    return 1e-3 * action.atanh().square().sum() - policy.critic(observation, action).min()


def assert_same_losses(policy, losses, critic_loss, actor_loss):
    assert_near(losses.per_sample.mean(), critic_loss)
    assert_near(losses.extra["actor_loss"], actor_loss)
    (losses.per_sample.mean() + losses.extra["actor_loss"]).backward()
    for network, own_loss in [(policy.critic, critic_loss), (policy.actor, actor_loss)]:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        for parameter, gradient in zip(parameters, th.autograd.grad(own_loss, parameters), strict=True):
            assert_near(parameter.grad, gradient)


@pytest.mark.parametrize("shares", [{"relabel_next": 0.5}, {"relabel_next": 0.3, "relabel_future": 0.2}])
@pytest.mark.parametrize(("critic_type", "batch_size"), [("contrastive", 512), ("classifier", 1_024)])
def test_the_learned_ratio_is_within_a_tenth_of_the_exact_one(shares, critic_type, batch_size):
    ring, options = Ring(4, 0.5), {"gamma": 0.7, "batch_size": batch_size, "tau": 0.1, "learning_rate": decaying(0.01)}
    model = on_ring(ring, 20_000, shares, critic_type, **options)
    assert_near(ring.learned_ratios(model.learn_offline(1_000)), ring.exact_ratios(0.7), rtol=0.1)


def test_the_ratio_is_exact_with_a_small_batch_and_with_original_goals():
    ring, shares = Ring(8, 0.5), {"relabel_original": 0.3, "relabel_next": 0.3, "relabel_future": 0.4}
    options = {"gamma": 0.7, "batch_size": 24, "tau": 0.1, "learning_rate": decaying(0.01)}
    model = on_ring(ring, 20_000, shares, "contrastive", **options).learn_offline(1_500)
    by_goal = ring.learned_ratios(model).sum(0) / ring.exact_ratios(0.7).sum(0)
    assert_near(by_goal, 1, rtol=0.2)
    assert_near(by_goal.mean(), 1, rtol=0.07)


@either_critic
def test_the_default_clip_lets_ratios_exceed_the_horizon(critic_type):
    ring = Ring(12, 1)
    model = on_ring(ring, 240, {}, critic_type, batch_size=256, tau=0.1, learning_rate=decaying(0.02)).learn_offline(
        700
    )
    learned = ring.learned_ratios(model)
    assert_near([np.roll(learned, -ahead, axis=1).diagonal().mean() for ahead in (1, 2, 3)], [6, 3, 1.5], rtol=0.15)


@either_critic
def test_the_actor_reaches_small_offset_goals_without_reward(critic_type):
    options = {"gamma": 0.8, "tau": 0.05, "batch_size": 128, "learning_starts": 2_000, "learning_rate": decaying(0.01)}
    network = {"net_arch": [32, 32], "critic_type": critic_type}
    model = build(CLearning, Point(), policy_kwargs=network, replay_buffer_kwargs={"state_dim": 2}, **options)
    model.learn(2_000).learn_offline(600)
    distances = []

    def measure(step, _):
        if step["done"]:
            last = step["info"]["terminal_observation"]
            distances.append(np.linalg.norm(last[:2] - last[2:]))

    evaluate_policy(model, model.env, 20, callback=measure)
    assert np.mean(distances) < 0.02  # a random walk ends 0.05 away


def test_target_critics_follow_by_tau_at_their_interval():
    model = on_ring(Ring(3, 1), 9, {}, tau=0.25, target_update_interval=2, learning_rate=0.1)
    critic, target = model.policy.critic, model.policy.critic_target
    first = copy.deepcopy(target)
    for n_updates, share in [(1, 0), (1, 0.25)]:
        model.learn_offline(n_updates)
        for online, old, new in zip(critic.parameters(), first.parameters(), target.parameters(), strict=True):
            assert_near(new, old + share * (online - old))


def scripted(env, flat=False):
    options = {"learning_starts": 30, "policy_kwargs": {"net_arch": [8]}, "replay_buffer_kwargs": FLAT if flat else {}}
    return build(CLearning, env, "MlpPolicy" if flat else "MultiInputPolicy", **options)


@pytest.mark.parametrize("flat", [False, True])
def test_achieved_and_desired_goals_are_standardised_alike(flat):
    model = scripted(Scripted(PATH, 1.3, flat), flat).learn(30).learn_offline(10)
    goals, raw = model.replay_buffer.goals, next_batch(model).observations
    scaled = model.policy.scaler(goals.with_goal(raw, goals.achieved(raw)))
    assert th.equal(goals.achieved(scaled), goals.desired(scaled))
    assert_near(goals.achieved(scaled).mean(0), 0, atol=0.25)
    assert_near(goals.achieved(scaled).std(0), 1, atol=0.15)


def test_vec_normalize_changes_nothing_also_after_loading_and_on_a_raw_env(tmp_path):
    def envs():
        return make_vec_env(lambda: Scripted(PATH, 1.3))

    plain, wrapped = (scripted(env).learn(30).learn_offline(10) for env in (envs(), VecNormalize(envs())))
    raw = envs().reset()
    raw["desired_goal"] += 1e-4
    normalized, action = wrapped.env.normalize_obs(raw), [0.5]
    wrapped.save(tmp_path / "model")
    for model in (wrapped, CLearning.load(tmp_path / "model", device="cpu")):
        assert_near(model.density_ratio(normalized, action), plain.density_ratio(raw, action), rtol=1e-3)
        assert_near(model.predict(normalized, deterministic=True)[0], plain.predict(raw, deterministic=True)[0], 1e-3)
    wrapped.set_env(envs())
    normalized = wrapped.learn(1).get_vec_normalize_env().normalize_obs(raw)
    assert_near(wrapped.density_ratio(normalized, action), plain.density_ratio(raw, action), rtol=1e-3)


def test_critics_take_separate_layers_and_initialisers():
    options = {"net_arch": [4], "state_arch": [5], "action_arch": [6], "output_init": "torch.nn.init.zeros_"}
    model = on_ring(Ring(3, 1), 9, {}, policy_kwargs=options | {"hidden_init": th.nn.init.ones_})
    weights = [p for p in model.policy.critic_target.twins[1].parameters() if p.dim() == 2]
    assert [(*w.shape, w.mean().item()) for w in weights] == [(5, 9, 1), (6, 1, 1), (4, 11, 1), (1, 4, 0)]
    assert_near(Ring(3, 1).learned_ratios(model), 1)


def test_an_env_without_goals_is_shown_both_layouts():
    with pytest.raises(ValueError, match=r"no goals.*'achieved_goal'.*\[state, goal\]"):
        build(CLearning, "Pendulum-v1")


@pytest.mark.parametrize(
    ("shares", "options", "message"),
    [
        ({}, {"policy_kwargs": {"critic_type": "contrastive", "state_arch": [4]}}, "state_arch belongs to"),
        ({"relabel_future": 1}, {"critic_type": "contrastive"}, "needs random goals"),
        ({"relabel_last": 0.1, "relabel_next": 0.4}, {}, "no part"),
        ({"relabel_next": 1}, {}, "needs random goals"),
        ({"relabel_next": 0}, {}, "next or future"),
        ({}, {"gamma": 1}, "gamma"),
        ({}, {"n_steps": 2}, "n_steps"),
        ({}, {"max_ratio": 0}, "max_ratio"),
    ],
)
def test_settings_outside_the_loss_are_refused(shares, options, message):
    with pytest.raises(ValueError, match=message):
        on_ring(Ring(3, 1), 9, shares, **options)
