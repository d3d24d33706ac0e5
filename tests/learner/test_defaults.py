"""What the presets choose by themselves, and that an argument which is given keeps SB3's meaning."""

import math

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import IdentityEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_qext import ActionRule, DoubleDQN, NoisyDQN, NovelActions, QTOpt, Rainbow
from sb3_qext.learner.q import schedules
from sb3_qext.learner.q.findings import Findings
from tests.contract.tasks import EachStep, Task, build, episodes, task, vec_task, weights
from tests.dqn.tables import END, TableEnv, assert_near, source_of


@pytest.mark.parametrize(("agent", "steps_per_update"), [(DoubleDQN, 4), (QTOpt, 2)])
@pytest.mark.parametrize("n_envs", [1, 2, 3, 16])
def test_the_number_of_updates_follows_the_number_of_envs(agent, steps_per_update, n_envs):
    model = build(agent, vec_task(agent, n_envs=n_envs), train_freq=None, learning_starts=0).learn(96)
    assert model._n_updates == 96 // steps_per_update


@pytest.mark.parametrize(
    ("given", "n_updates"), [({"train_freq": 2}, 6), ({"train_freq": None, "gradient_steps": 3}, 9)]
)
def test_a_pace_that_is_given_counts_steps_of_all_envs_together(given, n_updates):
    assert build(DoubleDQN, vec_task(DoubleDQN, n_envs=8), learning_starts=0, **given).learn(96)._n_updates == n_updates


def test_a_loaded_model_chooses_its_pace_anew_unless_it_was_changed(tmp_path):
    model = build(DoubleDQN, train_freq=None)
    model.save(tmp_path / "chosen")
    model.gradient_steps = 5
    model.save(tmp_path / "changed")
    loaded = [DoubleDQN.load(tmp_path / name, vec_task(DoubleDQN, n_envs=8)) for name in ("chosen", "changed")]
    assert [(each.train_freq.frequency, each.gradient_steps) for each in loaded] == [(1, 2), (4, 5)]


def test_a_run_in_pieces_is_the_unbroken_run():
    whole, pieces = (build(DoubleDQN, gym.make("CartPole-v1")) for _ in range(2))
    whole.learn(240)
    for _ in range(6):
        pieces.learn(40, reset_num_timesteps=False)
    assert_near(weights(pieces), weights(whole))


def test_new_runs_do_not_warm_up_again():
    model = build(DoubleDQN, learning_starts=None, buffer_size=2_000)
    assert [model.learn(400)._n_updates for _ in range(4)] == [0, 0, 50, 150]


def test_a_schedule_of_epsilon_that_is_assigned_follows_the_run():
    model, rates = build(DoubleDQN), EachStep(lambda model: model.exploration_rate)
    model.exploration_schedule = lambda left: left / 2
    assert (model.learn(40, rates).exploration_rate, rates.results[21]) == (0, 0.25)


def test_a_model_whose_arguments_turned_a_scale_off_opens_without_them(tmp_path):
    build(DoubleDQN, loss="huber").save(tmp_path / "model")
    assert not DoubleDQN.load(tmp_path / "model", loss=None).policy.normalize_values


def test_steps_that_are_not_this_models_own_choice_start_no_longer_window(tmp_path):
    def longest(model):
        return source_of(model, 200).draw_now().valid.sum(1).max()

    greedy = {"exploration_fraction": 0, "exploration_final_eps": 0}
    own, other = build(DoubleDQN, **greedy).learn(40), build(DoubleDQN)
    own.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer")
    noisy = build(QTOpt, action_noise=NormalActionNoise(np.zeros(2), np.ones(2)), **greedy).learn(40)
    offline = EachStep(lambda model: model._execution.update.source.needs.n_steps)
    own.learn_offline(1, offline)
    assert (longest(own), longest(other), longest(noisy), offline.results[1]) == (5, 1, 1, 1)
    assert own.replay_buffer.sample(50).discounts is None


def test_the_automatic_schedules_go_on_through_a_new_run_and_a_saved_file(tmp_path):
    build(DoubleDQN).learn(40).learn(40).save(tmp_path / "model")
    rates = EachStep(lambda model: model.exploration_rate)
    model = DoubleDQN.load(tmp_path / "model", task(DoubleDQN)).learn(40, rates)
    assert rates.results[40] == pytest.approx(0.03 + 0.97 * math.exp(-119 / schedules.FADING_STEPS))
    assert model.exploration_rate == 0.03  # for predict()
    assert model.policy.optimizer.param_groups[0]["lr"] == schedules.learning_rate(model._n_updates - 1)
    assert schedules.learning_rate(10**7) == 1e-4


def test_exploration_stays_high_until_three_steps_have_differed():
    findings, nothing = (
        Findings(),
        (np.array([-1.0, -1.0]), np.array([False, True]), [{}, {"TimeLimit.truncated": True}]),
    )
    findings.observe(*nothing, step=2)
    assert (findings.count, schedules.exploration_left(10**6, findings)) == (0, 0.5)
    findings.observe(np.array([5.0, -1.0]), np.array([False, True]), [{}, {}], step=10**6)
    assert findings.found_at is None
    findings.observe(np.array([-1.0, 0.0]), np.array([False, False]), [{}, {}], step=10**6)
    assert schedules.exploration_left(10**6 + schedules.FADING_STEPS, findings) == pytest.approx(0.5 / math.e)


@pytest.mark.parametrize("cls", [Rainbow, NoisyDQN])
def test_noisy_agents_find_every_right_action_without_a_warm_up(cls):
    options = {"batch_size": 32, "policy_kwargs": {"net_arch": [32]}}
    model = cls("auto", IdentityEnv(4), learning_starts=0, gamma=0.4, seed=3, **options).learn(1_200)
    assert model.predict(np.arange(4), deterministic=True)[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("n_envs", [1, 3])
def test_automatic_windows_stop_before_each_exploratory_action(n_envs, tmp_path):
    class Long(Task):
        def step(self, action):
            return *super().step(action)[:3], self.time == 12, {}

    env = vec_task(DoubleDQN, n_envs=n_envs, cls=Long)
    options = {"exploration_fraction": 0, "exploration_final_eps": 0.3, "learning_starts": 0, "gradient_steps": 0}
    model = build(DoubleDQN, env, **options).learn(48 * n_envs)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    greedy = model.replay_buffer.store.fields["greedy"].array[: 48 * n_envs].reshape(48, n_envs)
    for column, each in zip(greedy.T, env.envs, strict=True):
        seen, taken, *_ = zip(*each.unwrapped.steps, strict=True)
        is_best = model.predict(np.array(seen), deterministic=True)[0] == taken
        assert is_best[column].all() and 0.5 < column.mean() < 0.95

    batch = source_of(model, 500).draw_now()
    for slot, length in zip(batch.slots.tolist(), batch.valid.sum(1).tolist(), strict=True):
        row, column = divmod(slot, n_envs)
        expected = 1
        while expected < schedules.WINDOW and (row + expected) % 12 and greedy[row + expected, column]:
            expected += 1
        assert length == expected


def test_automatic_windows_are_single_steps_on_logged_data_and_in_another_buffer():
    logged = build(DoubleDQN)
    logged.load_dataset(episodes(task(DoubleDQN), 3))
    for model in (logged, build(DoubleDQN, replay_buffer_class=ReplayBuffer).learn(16)):
        assert source_of(model, 50).draw_now().valid.sum(1).tolist() == [1] * 50


def test_the_preferred_network_yields_to_arguments_that_it_would_change_the_meaning_of():
    class Own(FlattenExtractor):
        def forward(self, observations):
            return observations

    class HandWritten(DoubleDQN):
        def train(self, gradient_steps, batch_size=None):
            pass

    assert HandWritten("auto", task(DoubleDQN)).q_net.scaler is None
    default = build(DoubleDQN).policy
    assert default.normalize_observations and default.normalize_values and type(default.action_rule) is NovelActions
    assert not build(DoubleDQN, policy_kwargs={"features_extractor_class": Own}).policy.normalize_observations
    assert not build(DoubleDQN, loss="huber").policy.normalize_values
    assert type(build(DoubleDQN, exploration_fraction=0.2).policy.action_rule) is ActionRule
    assert DoubleDQN("auto", task(DoubleDQN, "image"), buffer_size=10).policy.net_arch == [512]


class Lock(TableEnv):
    """Only one sequence of sixteen actions is paid. Any other action ends the episode."""

    def __init__(self):
        key = np.random.default_rng(0).integers(2, size=16)
        successors = [
            [state + 1 if action == key[state] and state < 15 else END for action in (0, 1)] for state in range(16)
        ]
        super().__init__(successors, np.outer(np.arange(16) == 15, np.arange(2) == key[-1]))

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}


@pytest.mark.parametrize(("rule", "opens"), [("sb3_qext.NovelActions", True), ("sb3_qext.HeldActions", False)])
def test_seeking_untried_actions_opens_a_lock_that_random_ones_do_not(rule, opens):
    env = Lock()
    build(DoubleDQN, env, gradient_steps=0, policy_kwargs={"action_rule": rule}).learn(1_000)
    assert any(env.rewards[step] for step in env.taken) == opens


def test_envs_whose_episodes_end_together_do_not_all_seek_at_once():
    def chain():  # every episode lasts 40 steps, so seeking saves up its share during the first
        return gym.wrappers.TimeLimit(TableEnv([[(state + 1) % 9] * 30 for state in range(9)], np.zeros((9, 30))), 40)

    seekers = EachStep(lambda model: len(model.policy.action_rule._novelty.seeking))
    epsilon = {"exploration_initial_eps": 0.0625, "exploration_final_eps": 0.0625}
    model = build(DoubleDQN, make_vec_env(chain, 16), gradient_steps=0, learning_starts=0, **epsilon)
    model.learn(16 * 60, seekers)
    assert max(seekers.results.values()) == 16 * math.sqrt(0.0625)


def test_seeking_ends_when_all_is_tried_and_never_starts_where_states_do_not_recur():
    def is_seeking(model):
        return bool(model.policy.action_rule._novelty.seeking)

    on_lock, on_pole = EachStep(is_seeking), EachStep(is_seeking)
    build(DoubleDQN, Lock(), gradient_steps=0).learn(4_000, on_lock)
    pole = build(DoubleDQN, gym.make("CartPole-v1"), gradient_steps=0).learn(2_100, on_pole)
    assert any(on_lock.results.values()) and not any(list(on_lock.results.values())[-500:])
    assert not any(on_pole.results.values()) and not pole.policy.action_rule._novelty.is_useful
