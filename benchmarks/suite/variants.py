"""What the suite compares: the presets as they come, SB3's agents, and one preset with one thing changed."""

from typing import Any, NamedTuple

import gymnasium as gym

from benchmarks.suite.tasks import Task


class Variant(NamedTuple):
    """
    :param algo: The Zoo's name of the agent
    :param settings: Its Zoo entry, apart from the steps and the policy
    :param modules: What each of its runs imports first
    """

    algo: str
    settings: dict[str, Any]
    modules: tuple[str, ...] = ()

    def entry(self, task: Task) -> dict[str, Any]:
        """The whole entry for a task."""
        entry = {"n_timesteps": task.steps} | self.settings
        if self.algo in PEERS:
            space = task.make().observation_space
            entry["policy"] = "MlpPolicy"  # their CnnPolicy refuses images this small
            if isinstance(space, gym.spaces.Tuple):  # which SB3 refuses too
                entry["env_wrapper"] = "gymnasium.wrappers.FlattenObservation"
            if "normalize" in entry:
                entry["normalize"] = f"dict(norm_obs={isinstance(space, gym.spaces.Box)})"
        return entry


def _changed(**settings: Any) -> Variant:
    return Variant("double_dqn", settings)


PRESETS = {algo: Variant(algo, {}) for algo in ("double_dqn", "noisy_dqn", "c51", "rainbow")}
PEERS = {"ppo": Variant("ppo", {"normalize": True}), "dqn": Variant("dqn", {})}
CONDITIONS = {
    "64_envs": _changed(n_envs=64),
    "20_pieces": Variant("double_dqn", {}, ("benchmarks.suite.pieces",)),
    "other_units": _changed(env_wrapper="benchmarks.suite.tasks.OtherUnits"),
}
ABLATIONS = {
    "raw_inputs": _changed(policy_kwargs={"normalize_observations": False}),
    "raw_values": _changed(policy_kwargs={"normalize_values": False}),
    "no_layer_norm": _changed(policy_kwargs={"layer_norm": False}),
    "no_novelty": _changed(policy_kwargs={"action_rule": "sb3_qext.HeldActions"}),
    "plain_epsilon": _changed(policy_kwargs={"action_rule": None}),
    "one_step": _changed(n_steps=1),
    "uncut_windows": _changed(n_steps=8),
    "constant_rate": _changed(learning_rate=1e-3),
}
VARIANTS = PRESETS | PEERS | CONDITIONS | ABLATIONS
