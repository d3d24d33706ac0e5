"""Whole runs on a CUDA device. Without one, all of these are skipped."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_qext import DoubleDQN, QTOpt, Rainbow
from tests.learner.test_compiled import AGENTS, SWITCHES, assert_equals_eager, env_of, make, needs_gpu

pytestmark = [pytest.mark.gpu, needs_gpu]
MORE = {
    "recurrent": lambda **kw: make(policy="MlpLstmPolicy", **kw),
    "proposal": lambda **kw: make(QTOpt, env=env_of(actions=spaces.Box(-1, 1, (6,))), **kw),
    "branches": lambda **kw: make(env=env_of(actions=spaces.MultiDiscrete([3, 4])), **kw),
    "uint16": lambda **kw: make(env=env_of(spaces.Box(0, 9, (200,), np.uint16)), **kw),
}


@pytest.mark.parametrize("name", SWITCHES | MORE)
def test_every_switch_replays_to_the_eager_result(name):
    assert_equals_eager((SWITCHES | MORE)[name], "cuda", "cuda_graph")


@pytest.mark.parametrize("compile_update", [False, "cuda_graph"])
@pytest.mark.parametrize("name", ["Rainbow", "NoisyDQN", "QTOpt"])
def test_a_seed_fixes_the_weights(name, compile_update):
    one, other = (AGENTS[name](device="cuda", compile_update=compile_update).learn(300) for _ in range(2))
    th.testing.assert_close(one.policy.state_dict(), other.policy.state_dict(), rtol=0, atol=0)


def test_replayed_predictions_equal_eager_ones_and_are_not_overwritten():
    model = make(Rainbow, device="cuda", compile_update="cuda_graph")
    batches = np.random.default_rng(0).normal(0, 5, (150, 4, 3)).astype(np.float32)
    actions = [model.predict(batch, deterministic=True)[0] for batch in batches]
    assert model._execution._predictor.actor.runner.is_compiled
    np.testing.assert_array_equal(actions, [model.q_values(batch).argmax(1) for batch in batches])


@pytest.mark.parametrize(
    ("agent", "env", "n_steps", "score"),
    [(DoubleDQN, "CartPole-v1", 50_000, 150), (QTOpt, "Pendulum-v1", 12_000, -400)],
)
def test_the_defaults_learn(agent, env, n_steps, score):
    model = agent("auto", env, seed=0).learn(n_steps)
    assert model.device.type == "cuda"
    assert model.is_compiled
    assert evaluate_policy(model, model.env, 5)[0] > score
