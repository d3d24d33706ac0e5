"""Nothing that a user writes or changes is frozen by compiling, or bypassed by the fast path."""

import functools
import pathlib
import warnings

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

import sb3_qext
from sb3_qext import DoubleDQN, EagerFallbackWarning, QTOpt, pure
from sb3_qext.core.purity import is_pure
from sb3_qext.dqn import MlpPolicy
from tests.contract.tasks import EachStep, build, every_family, task, weights
from tests.learner.test_compiled import IMAGE, assert_same_weights, env_of, make

pytestmark = pytest.mark.usefixtures("traced_only")
SCALE = {"global": 1.0}


class Penalised(DoubleDQN):
    alpha = beta = 1.0
    coefs = {"size": 1.0}  # noqa: RUF012

    def extra_losses(self, batch):
        weight = self.alpha * self.beta * self.coefs["size"] * SCALE["global"]
        return {"penalty": weight * self.q_net(batch.observations).square().mean()}


class Scaled(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.factor = 1.0

    def forward(self, observations):
        return observations * self.factor * SCALE["global"]


@pure
class PureScaled(Scaled):
    pass


def scaled_loss(prediction, target):
    return SCALE["global"] * (prediction - target).abs()


def with_extractor(cls):
    return functools.partial(make, policy_kwargs={"features_extractor_class": cls})


def at_step(step, change):
    return EachStep(lambda model: change(model) if model.num_timesteps == step else None)


def shifting(**kwargs):
    return make(policy="CnnPolicy", env=env_of(IMAGE), **kwargs)


def leaky(**kwargs):
    return make(policy_kwargs={"activation_fn": nn.LeakyReLU}, exploration_final_eps=0, **kwargs)


def negate_values(model, patch):
    model.q_net.register_forward_hook(lambda module, inputs, values: -values)


def double_a_gradient(model, patch):
    next(model.q_net.parameters()).register_hook(lambda gradient: -2 * gradient)


CHANGES = {
    "class attribute": (functools.partial(make, Penalised), lambda m, patch: patch.setattr(Penalised, "alpha", 50)),
    "dict entry": (functools.partial(make, Penalised), lambda m, patch: patch.setitem(m.coefs, "size", 50)),
    "over a class default": (functools.partial(make, Penalised), lambda m, patch: setattr(m, "beta", 50)),
    "global of an extractor": (with_extractor(Scaled), lambda m, patch: patch.setitem(SCALE, "global", -3)),
    "global of a loss": (functools.partial(make, loss=scaled_loss), lambda m, patch: patch.setitem(SCALE, "global", 9)),
    "module hook": (make, negate_values),
    "tensor hook": (make, double_a_gradient),
}
COMPILED_CHANGES = {
    "policy option": (shifting, lambda m, patch: setattr(m.policy, "random_shift", 2)),
    "torch's module": (leaky, lambda m, patch: setattr(m.q_net.action_stream[2], "negative_slope", -2.0)),
    "pure module": (with_extractor(PureScaled), lambda m, patch: setattr(m.q_net.features_extractor, "factor", -3)),
    "replaced module": (make, lambda m, patch: m.q_net.action_stream.__setitem__(1, nn.Tanh())),
    "loss": (make, lambda m, patch: setattr(m, "loss", "huber")),
    "optimiser's state": (make, lambda m, patch: m.policy.optimizer.state.clear()),
}


@pytest.mark.parametrize("name", CHANGES | COMPILED_CHANGES)
def test_a_run_that_should_compile_obeys_a_callbacks_change_as_an_eager_one_does(name):
    build_model, change = (CHANGES | COMPILED_CHANGES)[name]

    def run(compile_update, step):
        with pytest.MonkeyPatch.context() as patch:
            return build_model(compile_update=compile_update).learn(120, at_step(step, lambda m: change(m, patch)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = run(True, 82)
    eager, unchanged = run(False, 82), run(False, None)
    assert_same_weights(fast, eager)
    assert (weights(eager) - weights(unchanged)).abs().max() > 2e-4
    assert fast.is_compiled == (name in COMPILED_CHANGES)
    assert sum(each.category is EagerFallbackWarning for each in caught) == (name in CHANGES)


def test_the_warning_names_the_code_and_the_declaration_that_gets_it_compiled():
    with pytest.warns(EagerFallbackWarning, match=r"Scaled is your own code.*@sb3_qext\.pure"):
        with_extractor(Scaled)(compile_update=True).learn(80)
    assert with_extractor(PureScaled)(compile_update=True).learn(80).is_compiled


def test_purity_is_declared_or_follows_from_adding_no_code():
    class Inherits(PureScaled):
        pass

    class OnlyDefaults(MlpPolicy):
        """It has a docstring, and a constructor."""

        def __init__(self, *args):
            super().__init__(*args, net_arch=[4])

    assert all(map(is_pure, [PureScaled, OnlyDefaults, th.sub, nn.MSELoss(), functools.partial(pure(lambda: 0))]))
    assert not any(map(is_pure, [Scaled, Inherits, scaled_loss, functools.partial(scaled_loss), lambda: 0]))


def test_none_of_our_modules_depends_on_the_training_mode():
    # Policy.learning relies on this, to save switching them.
    sources = pathlib.Path(sb3_qext.__file__).parent.glob("**/*.py")
    assert {path.name for path in sources if "self.training" in path.read_text().replace("training_env", "")} == {
        "policy.py",
        "hosted.py",
        "cells.py",  # it only sets the mode, around one call
    }


@pure
class StartsFrozen(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, observations):
        return self.layer(observations)


@every_family
@pytest.mark.parametrize("compile_update", [False, True])
def test_an_extractor_that_starts_frozen_is_trained_once_it_is_unfrozen(agent, compile_update):
    model = build(agent, compile_update=compile_update, policy_kwargs={"features_extractor_class": StartsFrozen})
    layer = next(each for each in model.policy.modules() if isinstance(each, StartsFrozen)).layer
    first = layer.weight.clone()
    assert th.equal(model.learn(20) and layer.weight, first)
    model.learn(20, at_step(24, lambda _: layer.requires_grad_()), reset_num_timesteps=False)
    assert not th.equal(layer.weight, first)


@pytest.mark.parametrize(("agent", "action"), [(DoubleDQN, 1), (QTOpt, [1.0, 3.0])])
@pytest.mark.parametrize("where", ["model", "policy", "policy's _predict"])
def test_an_overridden_choice_is_what_learning_and_predicting_use(agent, action, where, tmp_path):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return np.array([action] * len(observation) if observation.ndim == 2 else action), state

    def _predict(self, observation, deterministic=False):
        chosen = th.tensor(self.actions.from_env(np.array([action])))
        return (chosen if self.squash_output else self.actions.to_env(chosen)).expand(
            len(observation), *chosen.shape[1:]
        )

    env, policy, exploration = (
        task(agent),
        agent.policy_aliases["MlpPolicy"],
        {"exploration_fraction": 0, "exploration_final_eps": 0},
    )
    exploration["policy_kwargs"] = {"normalize_observations": False}
    if where == "model":
        model = build(agent, env, **exploration)
        model.predict = functools.partial(predict, model)
    else:
        policy = type("Own", (policy,), {"predict": predict} if where == "policy" else {"_predict": _predict})
        model = build(agent, env, policy, **exploration)
    model.learn(20)
    np.testing.assert_allclose([step[1] for step in env.steps[8:]], [action] * 12, atol=1e-6)
    np.testing.assert_allclose(model.predict(env.reset()[0], deterministic=True)[0], action, atol=1e-6)
    if where != "policy's _predict" and agent is QTOpt:
        with pytest.raises(ValueError, match=r"overridden predict.*cannot be exported"):
            model.export_onnx(tmp_path / "agent")
