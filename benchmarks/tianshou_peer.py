"""Tianshou's agents with our networks' sizes, in its own collect-and-update loop."""

from typing import Any

import gymnasium as gym
import torch as th

from benchmarks.turns import Contender, Round


def tianshou(kind: str, env_name: str, settings: dict[str, Any], n_steps: int) -> Contender:
    """:param kind: ``"C51"``, ``"Rainbow"``, or anything else for double DQN with priorities"""

    def contender() -> Round:
        from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
        from tianshou.env import DummyVectorEnv
        from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode

        is_atari = "NoFrameskip" in env_name
        single = _atari(env_name) if is_atari else gym.make(env_name)
        env = DummyVectorEnv([lambda: single])
        algorithm = _algorithm(kind, single.observation_space, single.action_space, settings)
        storage = {"ignore_obs_next": True, "save_only_last_obs": True, "stack_num": 4} if is_atari else {}
        if kind == "C51":
            buffer = VectorReplayBuffer(settings["buffer_size"], 1, **storage)
        else:
            buffer = PrioritizedVectorReplayBuffer(settings["buffer_size"], 1, alpha=0.5, beta=0.4, **storage)
        collector = Collector(algorithm, env, buffer, exploration_noise=True)
        collector.reset()
        collector.collect(n_step=settings["learning_starts"], random=True)

        def one_round(n_updates: int = n_steps // settings["train_freq"]) -> float:
            with policy_within_training_step(algorithm.policy):
                for _ in range(n_updates):
                    collector.collect(n_step=settings["train_freq"])
                    with torch_train_mode(algorithm):
                        algorithm.update(buffer=buffer, sample_size=settings["batch_size"])
            return n_steps

        one_round(5)
        return one_round

    return contender


def _atari(env_name: str) -> gym.Env:
    from tianshou.env.atari.atari_wrapper import wrap_deepmind

    gym.register_envs(__import__("ale_py"))
    return wrap_deepmind(gym.make(env_name))


def _algorithm(kind: str, observations: Any, actions: Any, settings: dict[str, Any]) -> Any:
    from tianshou.algorithm import C51, DQN, RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.env.atari.atari_network import C51Net, RainbowNet
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import NoisyLinear

    layers = settings["policy_kwargs"].get("net_arch")
    sizes = {"state_shape": observations.shape, "action_shape": int(actions.n)}
    network: th.nn.Module
    if layers is None:
        channels, height, width = observations.shape
        network = (C51Net if kind == "C51" else RainbowNet)(
            c=channels, h=height, w=width, action_shape=[int(actions.n)]
        )
    elif kind == "Rainbow":
        stream = {"hidden_sizes": layers[-1:], "linear_layer": NoisyLinear}
        network = Net(
            **sizes,
            hidden_sizes=layers[:-1],
            softmax=True,
            num_atoms=51,
            dueling_param=(stream, stream),
            linear_layer=NoisyLinear,
        )
    else:
        network = Net(**sizes, hidden_sizes=layers, softmax=kind == "C51", num_atoms=51 if kind == "C51" else 1)
    policy_class, algorithm_class = {"C51": (C51Policy, C51), "Rainbow": (C51Policy, RainbowDQN)}.get(
        kind, (DiscreteQLearningPolicy, DQN)
    )
    return algorithm_class(
        policy=policy_class(model=network, action_space=actions, eps_training=settings["exploration_final_eps"]),
        optim=AdamOptimizerFactory(lr=settings["learning_rate"]),
        n_step_return_horizon=3 if kind == "Rainbow" else 1,
        target_update_freq=settings["target_update_interval"] // settings["train_freq"],
    )
