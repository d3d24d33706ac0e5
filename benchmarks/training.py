"""Rows that time ``learn()`` after its warm-up, with the same settings for every library."""

import functools
import pkgutil
import timeit
from typing import Any
from unittest import mock

import gymnasium as gym
import torch as th
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tasks import fill, make_env, make_vector_env, policy_for
from benchmarks.textbook import textbook
from benchmarks.turns import Contender, Round, Row

OURS = "sb3_qext.DQN"
DQN = {"SB3": "stable_baselines3.DQN", "SBX": "sbx.DQN"}
SAC = {"SB3 SAC": "stable_baselines3.SAC", "SBX SAC": "sbx.SAC"}


def dqn(net_arch: list[int] | None, epsilon: float = 0.05, **changes: Any) -> dict[str, Any]:
    """The defaults of SB3's DQN, with epsilon at its final value so that every round is the same work."""
    settings = {"learning_rate": 1e-4, "buffer_size": 1_000_000, "learning_starts": 100, "batch_size": 32}
    settings |= {"train_freq": 4, "gradient_steps": 1, "target_update_interval": 10_000}
    settings |= {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon}
    return settings | {"policy_kwargs": {} if net_arch is None else {"net_arch": net_arch}} | changes


DEFAULTS = dqn([64, 64])
CONSTANT_EPSILON = {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05}
CARTPOLE_ZOO = dqn([256, 256], 0.04, learning_rate=2.3e-3, batch_size=64, buffer_size=100_000, learning_starts=1_000)
CARTPOLE_ZOO |= {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
ACROBOT_ZOO = dqn([256, 256], 0.1, learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0)
ACROBOT_ZOO |= {"target_update_interval": 250, "gradient_steps": 4}
ATARI = dqn(None, 0.01, buffer_size=10_000, target_update_interval=1_000)
MEDIUM = dqn([128, 128], batch_size=64, buffer_size=100_000, target_update_interval=500)
CONTINUOUS = {"learning_starts": 400, "batch_size": 256, "tau": 0.005, "policy_kwargs": {"net_arch": [256, 256]}}
PONG = "PongNoFrameskip-v4"
# One of these is passed as users pass it, and each library wraps it in its own way.
_GIVEN_BARE = ("CartPole-v1", "Acrobot-v1", "LunarLander-v3", "Pendulum-v1")


def build(agent: str, env_name: str, settings: dict[str, Any], n_envs: int = 1, stored: int = 0) -> Any:
    """A model of any library with SB3's interface, past its warm-up. ``vector:`` names a native vector env."""
    is_ours = agent.startswith("sb3_qext")
    if env_name.startswith("vector:"):
        env = make_vector_env(env_name.removeprefix("vector:"), n_envs, adapted=not is_ours)
    else:
        env = gym.make(env_name) if n_envs == 1 and env_name in _GIVEN_BARE else make_env(env_name, n_envs)
    extra = {"compile_update": "cuda_graph" if th.cuda.is_available() else True} if is_ours else {}
    model = pkgutil.resolve_name(agent)(
        policy_for(env), env, seed=0, **textbook(agent.removeprefix("sb3_qext."), **extra | settings)
    )
    if stored:
        fill(model.replay_buffer, model.env, stored)
    return model.learn(settings["learning_starts"] + 3 * max(settings.get("train_freq", 1) * n_envs, 20))


def learner(agent: str, env_name: str, settings: dict[str, Any], n_steps: int, **setup: int) -> Contender:
    """Rounds of ``n_steps``."""

    def contender() -> Round:
        model = build(agent, env_name, settings, **setup)

        def one_round() -> float:
            before = model.num_timesteps
            return model.learn(n_steps, reset_num_timesteps=False).num_timesteps - before

        return one_round

    return contender


def flops_per_step(agent: str, env_name: str, settings: dict[str, Any], n_envs: int = 1) -> float:
    """In our matrix products and convolutions, counted on an eager run."""
    model = build(agent, env_name, settings | {"compile_update": False}, n_envs)
    before = model.num_timesteps
    with FlopCounterMode(display=False) as counter:
        model.learn(40 * n_envs, reset_num_timesteps=False, log_interval=None)
    return counter.get_total_flops() / (model.num_timesteps - before)


def peak_flops() -> float:
    """The best rate of a large float32 product, by either of torch's libraries."""
    square = th.randn(1024, 1024, device="cuda" if th.cuda.is_available() else "cpu")
    products = [lambda: (square @ square)[0, 0].item()]
    if square.is_cpu and th.backends.mkldnn.is_available():
        products.append(lambda: th.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    return 2 * 1024**3 / min(min(timeit.repeat(product, number=1, repeat=20)) for product in products)


def row(
    name: str,
    env_name: str,
    settings: dict[str, Any],
    n_steps: int,
    peers: dict[str, str | Contender],
    agent: str = OURS,
    ours: dict[str, Any] | None = None,
    threads: int = 1,
    **setup: int,
) -> Row:
    """
    :param peers: The dotted path of each peer's class, or a ready contender
    :param ours: Settings that only our agent takes
    """
    own_settings = settings | (ours or {})
    contenders = {"ours": learner(agent, env_name, own_settings, n_steps, **setup)}
    for label, peer in peers.items():
        contenders[label] = learner(peer, env_name, settings, n_steps, **setup) if isinstance(peer, str) else peer
    flops = functools.partial(flops_per_step, agent, env_name, own_settings, setup.get("n_envs", 1))
    return Row(name, contenders, threads=threads, flops=flops)


def dqn_rows() -> list[Row]:
    """Our learner with every switch off."""
    rows = []
    for name, env_name, settings, n_steps in [
        ("CartPole, DQN's defaults", "CartPole-v1", DEFAULTS, 6_000),
        ("CartPole, the Zoo's DQN config", "CartPole-v1", CARTPOLE_ZOO, 2_048),
        ("Acrobot, the Zoo's DQN config", "Acrobot-v1", ACROBOT_ZOO, 800),
        ("Pong, batch 32, update every 4", PONG, ATARI, 240),
    ]:
        peers: dict[str, Any] = {"SB3": DQN["SB3"]} if env_name == PONG else dict(DQN)
        peers["ours, eager"] = learner(OURS, env_name, settings | {"compile_update": False}, n_steps)
        if env_name == PONG:
            peers["ours, native env"] = learner(OURS, f"native:{PONG}", settings, n_steps)
        rows.append(row(name, env_name, settings, n_steps, peers))
    return rows


def size_rows() -> list[Row]:
    """Sizes and kinds of observation that the code was never tuned on."""
    sb3: dict[str, Any] = {"SB3": DQN["SB3"]}
    both: dict[str, Any] = dict(DQN)
    large = dqn([400, 300, 200], batch_size=200, buffer_size=10_000)
    return [
        row("CartPole, 8 envs", "CartPole-v1", DEFAULTS, 16_000, both, n_envs=8),
        row("CartPole, 64 separate envs", "CartPole-v1", DEFAULTS, 64_000, both, n_envs=64),
        row("CartPole, 64 envs in one vector env", "vector:CartPole-v1", DEFAULTS, 192_000, both, n_envs=64),
        row("The same, 1,024 envs", "vector:CartPole-v1", DEFAULTS, 512_000, both, n_envs=1_024),
        row("CartPole, full buffer of 1M", "CartPole-v1", DEFAULTS, 5_000, sb3, stored=1_000_000),
        row("LunarLander, 400x300x200, batch 200", "LunarLander-v3", large, 1_000, both),
        row("The same, two threads", "LunarLander-v3", large, 1_000, both, threads=2),
        row("Bit flipping (Dict), 48x48", "Bits", dqn([48, 48], batch_size=48), 3_000, sb3),
        row("Pong, two threads", PONG, ATARI, 240, sb3, threads=2),
    ]


def agent_rows() -> list[Row]:
    """Each agent beside its nearest peer."""
    from benchmarks.tianshou_peer import tianshou

    def versus_tianshou(
        kind: str, agent: str, env_name: str, settings: dict[str, Any], n_steps: int, **ours: Any
    ) -> Row:
        peer = {"Tianshou": tianshou(kind, env_name, settings, n_steps)}
        name = f"{kind}, {env_name.split('-')[0].removesuffix('NoFrameskip')}"
        return row(name, env_name, settings, n_steps, dict(peer), f"sb3_qext.{agent}", ours)

    quantiles = MEDIUM | {"policy_kwargs": {"net_arch": [128, 128], "n_quantiles": 50}, "max_grad_norm": 10}
    quantile_head = {"policy_kwargs": quantiles["policy_kwargs"] | {"head": "quantile", "huber_kappa": 1}}
    her = {"replay_buffer_class": pkgutil.resolve_name("stable_baselines3.HerReplayBuffer")}
    sac_her = learner(SAC["SB3 SAC"], "PointMaze_UMaze-v3", CONTINUOUS | her, 150)
    twin_classifiers = {"net_arch": [256, 256], "critic_type": "classifier", "layer_norm": False}
    sequences = {"batch_size": 13, "n_steps": 20}  # 260 positions
    return [
        row("NoisyDQN, CartPole", "CartPole-v1", MEDIUM, 3_000, {"SB3 DQN": DQN["SB3"]}, "sb3_qext.NoisyDQN"),
        versus_tianshou("prioritized double DQN", "DoubleDQN", "CartPole-v1", MEDIUM, 2_000, prioritized_replay=True),
        versus_tianshou("C51", "C51", "CartPole-v1", MEDIUM, 2_000, target_mode="double"),
        versus_tianshou("Rainbow", "Rainbow", "CartPole-v1", MEDIUM, 1_600),
        versus_tianshou("C51", "C51", PONG, ATARI, 160, target_mode="double"),
        versus_tianshou("Rainbow", "Rainbow", PONG, ATARI, 120),
        row(
            "QR-DQN, CartPole",
            "CartPole-v1",
            quantiles,
            2_400,
            {"sb3-contrib": "sb3_contrib.QRDQN"},
            ours=quantile_head,
        ),
        row("QTOpt, Pendulum, 256x256, batch 256", "Pendulum-v1", CONTINUOUS, 150, dict(SAC), "sb3_qext.QTOpt"),
        row("PCL, the same", "Pendulum-v1", CONTINUOUS, 150, {"SB3 SAC": SAC["SB3 SAC"]}, "sb3_qext.PCL", sequences),
        row(
            "CLearning, PointMaze, the same",
            "PointMaze_UMaze-v3",
            CONTINUOUS,
            150,
            {"SB3 SAC+HER": sac_her},
            "sb3_qext.CLearning",
            {"train_freq": 1, "policy_kwargs": twin_classifiers},
        ),
    ]


def cost_rows() -> list[Row]:
    """What our own options cost."""

    def with_defaults() -> Round:
        model = pkgutil.resolve_name("sb3_qext.DoubleDQN")("auto", "CartPole-v1", seed=0, compile_update=True)
        model.learn(12_000)  # until most actions are greedy
        return lambda: model.learn(10_000, reset_num_timesteps=False) and 10_000

    plain_preset = learner("sb3_qext.DoubleDQN", "CartPole-v1", {"learning_starts": 1_000, **CONSTANT_EPSILON}, 10_000)
    settings = dqn([256, 256], batch_size=128, train_freq=1)
    plain = learner(OURS, "CartPole-v1", settings, 2_000, stored=1_000_000)
    switches = {"prioritized_replay": True, "n_steps": 3}
    pacman, long_warm_up = "native:MsPacmanNoFrameskip-v4", ATARI | {"learning_starts": 2_500}
    raw = learner(OURS, pacman, long_warm_up, 320)

    def unchecked() -> Round:
        mock.patch("sb3_qext.vec_env.adapter.check_finite", lambda *_: None).start()
        return learner(OURS, "CartPole-v1", DEFAULTS, 30_000)()

    return [
        Row("DoubleDQN's defaults, CartPole", {"ours": with_defaults, "plain, 64x64, batch 64": plain_preset}),
        row("Checks for NaN, CartPole, DQN's defaults", "CartPole-v1", DEFAULTS, 30_000, {"none": unchecked}),
        row(
            "Priorities and 3 steps, 1M stored",
            "CartPole-v1",
            settings,
            2_000,
            {"uniform, 1 step": plain},
            ours=switches,
            stored=1_000_000,
        ),
        row(
            "Compressed frames, MsPacman",
            pacman,
            long_warm_up,
            320,
            {"raw frames": raw},
            ours={"optimize_memory_usage": True},
        ),
    ]
