import copy

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise

from sb3_qext import PCL, CLearning, DoubleDQN, GoalRelabelingBuffer, QTOpt, Rainbow, StoreSource, qtopt, record_dataset
from tests.contract.tasks import EachStep, build, task
from tests.learner.memory.walks import VECTOR, MaskedWalk, recurrent, state_after, walks

THREE = spaces.Discrete(3)
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (6, 2, 3)).astype(np.float32)


class OwnPredict(DoubleDQN):
    def predict(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
        actions, state = super().predict(observation, state, episode_start, deterministic)
        return 0 * actions, state


@pytest.mark.parametrize(
    "make",
    [
        lambda **kw: recurrent(exploration_final_eps=1, **kw),
        lambda **kw: recurrent(Rainbow, walks(THREE, kind=MaskedWalk), **kw),
        lambda **kw: recurrent(QTOpt, action_noise=NormalActionNoise(np.zeros(3), np.ones(3)), **kw),
        lambda **kw: recurrent(OwnPredict, **kw),
    ],
    ids=["random", "masks", "noise", "own predict"],
)
def test_learning_carries_the_state_of_the_stored_steps_whatever_chose_their_actions(make):
    model = make(gradient_steps=0, train_freq=1)
    for step in range(20):
        model.learn(2, reset_num_timesteps=False)
        for env, has_ended in enumerate(model._last_episode_starts):
            expected = 0 if has_ended else state_after(model, th.tensor(2 * step + env))[0][0]
            np.testing.assert_allclose(model._collector.running.rows[env], expected, atol=1e-5)


def test_the_state_ends_wherever_the_stored_episodes_break_off(tmp_path):
    def running():
        model = recurrent(env=task(DoubleDQN)).learn(4)
        assert model._collector.running.rows.any()
        return model

    assert not running().learn(0)._collector.running.rows.any()
    stopped = running().learn(4, EachStep(stop_at=7), reset_num_timesteps=False)
    assert not stopped.learn(0, reset_num_timesteps=False)._collector.running.rows.any()
    model = running()
    model.set_env(model.get_env(), force_reset=False)
    assert not model._collector.running.rows.any()
    model = running()
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert not model._collector.running.rows.any()


def played(model, deterministic=True):
    """The actions and the state after each step."""
    results, state = [], None
    for observations in OBSERVATIONS:
        actions, state = model.predict(observations, state, deterministic=deterministic)
        results.append((actions, *state))
    return results


@pytest.mark.parametrize("agent", [DoubleDQN, QTOpt])
def test_episode_start_clears_only_its_own_row_and_the_callers_state_stays(agent):
    model = recurrent(agent)
    _, state = played(model)[-1]
    before = state.copy()
    _, (after,) = model.predict(OBSERVATIONS[0], (state,), np.array([True, False]), deterministic=True)
    np.testing.assert_array_equal(state, before)
    np.testing.assert_allclose(after[0], model.predict(OBSERVATIONS[0, 0], deterministic=True)[1][0][0], atol=1e-5)
    alone = model.policy.predict(OBSERVATIONS[0, 1], (state[1:],), deterministic=True)[1][0]
    np.testing.assert_allclose(after[1], alone[0], atol=1e-5)
    assert not np.allclose(after[1], played(model)[0][1][1], atol=1e-3)


def test_predict_remembers_the_random_action_that_it_returns():
    model = recurrent()
    model.exploration_rate = 1
    results = played(model, deterministic=False)
    assert len(np.unique([actions for actions, _ in results])) == 3
    for actions, state in results:
        np.testing.assert_array_equal(state, model.policy.state_after((state,), actions)[0])


ACTIONS = {
    "choice": (DoubleDQN, spaces.Discrete(3, start=-1), 1, [2]),
    "choices": (DoubleDQN, spaces.MultiDiscrete([2, 3]), np.array([1, 2]), [5]),
    "amounts": (QTOpt, spaces.Box(0, 4, (2,)), np.array([1, 4]), [-0.5, 1]),
    "mixed": (QTOpt, spaces.Tuple([THREE, spaces.Box(0, 4, (1,))]), (2, np.array([1])), [-1, -1, 1, -0.5]),
}


@pytest.mark.parametrize(("agent", "space", "action", "encoded"), ACTIONS.values(), ids=ACTIONS)
def test_state_after_takes_exactly_one_action_for_each_env(agent, space, action, encoded):
    model = recurrent(agent, walks(space))
    _, state = model.predict(OBSERVATIONS[0, 0])
    for given in (action, [action]):
        assert model.policy.state_after(state, given)[0][0].tolist() == [*state[0][0, : -len(encoded)], *encoded]
    with pytest.raises(ValueError, match="for each of 1 envs"):
        model.policy.state_after(state, [action, action])
    with pytest.raises(ValueError, match="for each of 2 envs"):
        model.policy.state_after(model.predict(OBSERVATIONS[0])[1], action)
    with pytest.raises(ValueError, match="but got None"):
        model.policy.state_after(None, action)


@pytest.mark.parametrize(("name", "policy_alone"), [("choice", False), ("amounts", True), ("mixed", False)])
def test_a_recorded_policy_remembers_the_random_actions_that_replaced_its_own(name, policy_alone, monkeypatch):
    agent, space, _, encoded = ACTIONS[name]
    model, env = recurrent(agent, walks(space)), walks(space)
    player = model.policy if policy_alone else model
    predict, step, states, taken = player.predict, env.step, [], []
    monkeypatch.setattr(player, "predict", lambda *given, **named: states.append(given[1]) or predict(*given, **named))
    monkeypatch.setattr(env, "step", lambda actions: taken.append(actions) or step(actions))
    record_dataset(player, env, 30, random_share=0.5, seed=0)
    remembered = th.tensor(np.array([rows[:, -len(encoded) :] for (rows,) in states[1:]]))
    expected = th.tensor(model.policy.actions.from_env(np.concatenate(taken[:-1]))).float().view_as(remembered)
    as_taken = model.policy.actions.as_taken if agent is QTOpt else th.clone
    th.testing.assert_close(as_taken(remembered), as_taken(expected))


def test_a_saved_model_and_a_saved_policy_play_as_before(tmp_path):
    model = recurrent(network={"cell": "lstm"}).learn(24)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = DoubleDQN.load(tmp_path / "model", model.get_env())
    for each in (loaded, DoubleDQN.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_equal(played(each), played(model))
    assert loaded.learn(24, reset_num_timesteps=False)._n_updates > model._n_updates


def test_a_copy_goes_on_as_the_original_does():
    model = recurrent(Rainbow).learn(24)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each.learn(24, reset_num_timesteps=False)
    th.testing.assert_close(twin.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("agent", "cell"), [(DoubleDQN, "lstm"), (QTOpt, "hgru")])
def test_an_exported_file_takes_and_gives_the_state(agent, cell, tmp_path):
    model = recurrent(
        agent, network={"cell": cell} | ({"n_action_samples": 1, "cem_iterations": 1} if agent is QTOpt else {})
    )
    model.learn(24).export_onnx(tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    for n_envs in (1, 2):
        state = np.zeros((n_envs, model.policy.state_size), np.float32)
        for observations, expected in zip(OBSERVATIONS, played(model), strict=True):
            inputs = {"observation": observations[:n_envs], "recurrent_state": state}
            actions, state = session.run(["action", "next_recurrent_state"], inputs)
            np.testing.assert_allclose(actions, expected[0][:n_envs], atol=1e-5)
            np.testing.assert_allclose(state, expected[1][:n_envs], atol=1e-5)


def test_a_state_that_does_not_fit_is_refused():
    model = recurrent()
    _, state = played(model)[0]
    for wrong in (state, (state[:1],), (state, state)):
        with pytest.raises(ValueError, match=r"a tuple of one array of shape \(2, 8\)"):
            model.predict(OBSERVATIONS[0], wrong)
    with pytest.raises(ValueError, match="one flag for each of 2 envs"):
        model.predict(OBSERVATIONS[0], (state,), np.ones(3, bool))
    with pytest.raises(ValueError, match="non-finite"):
        model.predict(OBSERVATIONS[0], (state * np.nan,))


@pytest.mark.parametrize(
    ("agent", "policy"), [(PCL, "MlpLstmPolicy"), (PCL, qtopt.MlpLstmPolicy), (CLearning, "MultiInputLstmPolicy")]
)
def test_agents_without_recurrent_policies_say_so(agent, policy):
    with pytest.raises(ValueError, match="has no recurrent policies"):
        build(agent, policy=policy)


GOALS = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], VECTOR))
RELABELING = {"replay_buffer_class": GoalRelabelingBuffer, "replay_buffer_kwargs": {"goal_tolerance": 0.1}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_buffer_class": ReplayBuffer}, "which ReplayBuffer does not give"),
        ({"env": walks(THREE, GOALS), "policy": "MultiInputLstmPolicy"} | RELABELING, "GoalRelabelingBuffer does not"),
        ({"batch_source": StoreSource}, "must subclass SequenceSource"),
        ({"network": {"cell": "rnn"}}, "cell must be one of 'hgru', 'lstm'"),
        ({"network": {"lstm_hidden_size": 5}}, "must be even"),
        ({"network": {"sequence_length": 0}}, "sequence_length must be a whole number"),
        ({"network": {"burnin": 3}}, "Did you mean 'burn_in'"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        recurrent(**options)


def test_a_shuffled_log_is_refused():
    states = np.random.default_rng(0).permutation(50).astype(np.float32)[:, None] + 0.5
    log = {"observations": states, "next_observations": states + 1, "actions": np.arange(50) % 2}
    log |= {"rewards": np.ones(50), "terminals": np.zeros(50, bool)}
    assert DoubleDQN("MlpPolicy", log).replay_buffer.size() == 50
    with pytest.raises(ValueError, match="could learn no memory"):
        DoubleDQN("MlpLstmPolicy", log)
