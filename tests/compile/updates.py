"""The graph of an agent's update on the ``meta`` device, which has no values and does not mix with the CPU."""

from unittest import mock

import numpy as np
import pytest
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode

import sb3_qext
from sb3_qext.compile import cache

ENVS = {"Rainbow": "CartPole-v1", "DoubleDQN": "CartPole-v1", "QTOpt": "Pendulum-v1", "PCL": "Pendulum-v1"}


class Traced(BaseException):
    """Carries a graph and its inputs past the fallback, which catches only errors."""


def model_on_meta(agent, compile_update, **policy_kwargs):
    """It has 100 stored steps."""

    def make(**settings):
        options = {"net_arch": [16]} | policy_kwargs
        return getattr(sb3_qext, agent)("MlpPolicy", ENVS[agent], buffer_size=500, policy_kwargs=options, **settings)

    model, collector = make(device="meta", compile_update=compile_update), make(device="cpu", learning_starts=500)
    model.replay_buffer = collector.learn(100).replay_buffer
    model._review = lambda *_: None  # it reads values
    policy = model.policy
    policy.optimizer = type(policy.optimizer)(policy.parameters(), lr=0.1)  # moving to meta has replaced them
    return model


def update_on_meta(agent, **policy_kwargs):
    """The graph and the inputs that a fresh run hands to the compiler."""

    def stop(graph, inputs):
        raise Traced(graph, inputs)

    with mock.patch.object(cache, "code_for", stop), pytest.raises(Traced) as caught:
        model_on_meta(agent, True, **policy_kwargs).train(2, 8)
    return caught.value.args


class Uploads(TorchDispatchMode):
    """Counts the copies from the host to the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (th.ops.aten.copy_.default, th.ops.aten._to_copy.default):
            source = args[1] if func is th.ops.aten.copy_.default else args[0]
            self.count += source.is_cpu and result.is_meta
        return result


def copies_before_an_update(agent, n_new_steps=4):
    """Those that bring so many new steps, and the random numbers of a batch, to the device."""
    model = model_on_meta(agent, False)
    update, buffer = model._current_update(8), model.replay_buffer
    update.source.draw(update.source._host_draws)
    observation, action = buffer.observations[0].copy(), buffer.actions[0].copy()
    for _ in range(n_new_steps):
        buffer.add(observation, observation, action, np.zeros(1), np.zeros(1, bool), [{}])
    with Uploads() as uploads:
        update.source.constants()
        update.source.stage()
    return uploads.count
