"""What programs do to the parts of SB3's DQN has the same effect on ours."""

import copy
import functools

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_qext import DQN, PCL, ActionRule, DoubleDQN, ImpalaEncoder, TargetRule
from sb3_qext.core.purity import is_pure
from tests.contract.tasks import EachStep, build, task
from tests.dqn.tables import END, TableEnv, assert_near
from tests.learner.test_compiled import make


def small(cls=DQN, policy="MlpPolicy", kind="vector", **options):
    settings = {"learning_starts": 8, "batch_size": 4, "buffer_size": 100, "target_update_interval": 12, "seed": 0}
    return cls(policy, task(DoubleDQN, kind), device="cpu", **settings | options)


def test_the_layers_and_their_weights_have_sb3s_names():
    stock, ours, calls = small(sb3.DQN, seed=1), small(), []
    ours.policy.load_state_dict(stock.policy.state_dict())
    states = th.ones(1, 4)
    assert th.equal(ours.q_net(states), stock.q_net(states))
    ours.set_parameters({"policy": {"q_net.q_net.4.bias": th.zeros(3)}}, exact_match=False)
    assert not ours.q_net.q_net[4].bias.any()
    ours.q_net.q_net[4] = nn.Linear(64, 3, bias=False)
    nn.init.zeros_(ours.q_net.q_net[4].weight)
    ours.q_net.q_net.register_forward_hook(lambda *_: calls.append(1))
    assert not ours.q_values(np.ones(4)).any() and calls == [1]


def test_the_target_follows_a_layer_that_a_callback_has_replaced():
    layer = nn.Linear(64, 3)
    replace = EachStep(lambda model: model.num_timesteps == 14 and model.q_net.q_net.__setitem__(4, layer))
    assert th.equal(small().learn(24, replace).q_net_target.q_net[4].weight, layer.weight)


def test_training_mode_leaves_out_the_target_and_predicting_ends_it_in_every_part():
    model = small(policy_kwargs={"activation_fn": nn.Dropout})
    model.policy.set_training_mode(True)
    assert model.q_net.training and not model.q_net_target.training
    model.policy.set_training_mode(False)
    model.q_net.q_net[1].train()
    assert_near(model.q_values(np.ones(4)), model.q_values(np.ones(4)))


def test_a_hosted_policy_gets_what_is_set_on_it_and_its_own_training_mode():
    class Own(DQNPolicy):
        temperature, modes = 1, ()

        def set_training_mode(self, mode):
            self.modes += (mode,)
            super().set_training_mode(mode)

    model = small(DoubleDQN, Own)
    model.policy.temperature = 2
    model.policy.optimizer = optimizer = th.optim.SGD(model.q_net.parameters(), 0.1)
    guest = model.learn(12).policy.guest
    assert (guest.temperature, guest.optimizer, True in guest.modes) == (2, optimizer, True)


def test_an_overridden_learning_rate_reaches_each_group():
    class Frozen(DQN):
        def _update_learning_rate(self, optimizer):
            optimizer.param_groups[0]["lr"] = 0.0

    model = small(Frozen, compile_update=True)
    before = copy.deepcopy(model.q_net.state_dict())
    th.testing.assert_close(model.learn(24).q_net.state_dict(), before, rtol=0, atol=0)


def test_a_step_hook_that_replaces_sb3s_owns_epsilon_and_the_target():
    class Own(DQN):
        def _on_step(self):
            self._n_calls += 1
            if self._n_calls % 20 == 0:
                polyak_update(self.q_net.parameters(), self.q_net_target.parameters(), 1)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1)
            self.exploration_rate = 0.25

    model = small(Own).learn(16)
    assert not th.equal(model.q_net.q_net[0].weight, model.q_net_target.q_net[0].weight)
    model.gradient_steps = 0
    model.learn(4, reset_num_timesteps=False)
    assert (model._n_calls, model.exploration_rate, model.get_env().envs[0].unwrapped.time) == (20, 0.25, 0)
    assert th.equal(model.q_net.q_net[0].weight, model.q_net_target.q_net[0].weight)


def test_the_target_follows_a_hand_written_update_that_is_not_counted():
    class Own(DQN):
        def train(self, gradient_steps, batch_size):
            if self.num_timesteps < 36:
                self._n_updates = 1
                self.q_net.q_net[0].bias.data += 1

    model = small(Own).learn(36)
    assert th.equal(model.q_net.q_net[0].bias, model.q_net_target.q_net[0].bias)


def test_a_variant_of_the_nature_cnn_gets_sb3s_layers():
    class Variant(NatureCNN):
        pass

    options = {"policy": "CnnPolicy", "kind": "image", "policy_kwargs": {"features_extractor_class": Variant}}
    assert small(**options).policy.net_arch == small(sb3.DQN, **options).policy.net_arch == [64, 64]


@pytest.mark.parametrize("extractor", [None, ImpalaEncoder])
def test_load_takes_the_policy_kwargs_of_training(extractor, tmp_path):
    given = {"features_extractor_class": extractor, "features_extractor_kwargs": {}}
    small(policy="CnnPolicy", kind="image", policy_kwargs=given).save(tmp_path / "model")
    assert DQN.load(tmp_path / "model", policy_kwargs=given).policy_class.convolutional


def test_a_copy_has_the_env_that_was_assigned():
    model = small()
    model.env = None
    assert copy.deepcopy(model).env is None
    model.env = small().env
    model.env.mark = 7
    assert copy.deepcopy(model).env.mark == 7


def test_qrdqns_quantiles_survive_small_rewards(tmp_path):
    env = TableEnv([[END, END]], [[0.001, 0.002]])
    stock = QRDQN("MlpPolicy", env, buffer_size=10, policy_kwargs={"n_quantiles": 4}, seed=0, device="cpu")
    stock.save(tmp_path / "stock")
    options = {"policy_kwargs": {"head": "quantile", "n_quantiles": 4}, "learning_rate": 0, "learning_starts": 8}
    model = DQN("MlpPolicy", env, **options)
    model.set_parameters(tmp_path / "stock")
    before = model.q_values(0)
    assert_near(model.learn(16).q_values(0), before)
    assert model.q_net.head.unit < 0.01


def test_wrapped_functions_and_custom_gradients_are_the_users_code():
    class Double(th.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)

    @functools.wraps(nn.functional.mse_loss)
    def disguised(*arguments):
        return 0

    assert not is_pure(Double.apply) and not is_pure(disguised) and is_pure(nn.functional.mse_loss)


@pytest.mark.usefixtures("traced_only")
def test_a_compiled_update_follows_a_change_to_a_loss_module():
    def run(compile_update):
        model = make(loss=nn.HuberLoss("none"), compile_update=compile_update)
        return model.learn(120, EachStep(lambda m: m.num_timesteps == 82 and setattr(m.loss, "delta", 0.001)))

    th.testing.assert_close(run(True).q_net.state_dict(), run(False).q_net.state_dict(), rtol=1e-3, atol=2e-5)


def test_an_action_rules_own_weights_are_trained():
    class Weighted(ActionRule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(th.ones(()))

    policy = build(DoubleDQN, policy_kwargs={"action_rule": Weighted}).policy
    assert any(each is policy.action_rule.weight for each in policy.optimizer.param_groups[0]["params"])


def test_pcl_refuses_a_target_rule_whose_rewards_it_would_ignore():
    class Bonus(TargetRule):
        def rewards(self, step):
            return step.batch.returns + 1

    with pytest.raises(ValueError, match=r"cannot override rewards\(\). Use QTOpt"):
        build(PCL, target_mode=Bonus)
