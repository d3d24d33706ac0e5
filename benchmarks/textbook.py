"""The presets with nothing but what their papers have. Peers do the same work, and tests can work it out by hand."""

from typing import Any

_PLAIN = {
    "learning_rate": 1e-3,
    "learning_starts": 1_000,
    "gradient_steps": 1,
    "n_steps": 1,
    "exploration_fraction": 0.1,
}
_DISCRETE = _PLAIN | {"train_freq": 4, "batch_size": 64, "target_update_interval": 250, "exploration_final_eps": 0.05}
_BOX = _PLAIN | {"train_freq": 1, "tau": 0.01, "exploration_final_eps": 0.1}
_NO_EPSILON = {"exploration_initial_eps": 0, "exploration_final_eps": 0}
_UNSCALED = {"normalize_observations": False, "normalize_values": False}
_LAYERS = _UNSCALED | {"layer_norm": False, "net_arch": None}
_SEARCH = _UNSCALED | {
    "n_action_samples": 64,
    "cem_iterations": 3,
    "layer_norm": False,
    "twin_critics": False,
    "proposal": False,
}
#: For each preset, its arguments and its ``policy_kwargs``
_PRESETS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "DoubleDQN": (_DISCRETE, _LAYERS),
    "NoisyDQN": (_DISCRETE | _NO_EPSILON | {"target_mode": "target"}, _LAYERS),
    "C51": (_DISCRETE | {"target_mode": "target"}, _LAYERS),
    "Rainbow": (_DISCRETE | _NO_EPSILON | {"n_steps": 3}, _LAYERS | {"initial_sigma": None}),
    "QTOpt": (_BOX, _SEARCH),
    "PCL": (_BOX | {"batch_size": 8, "n_steps": 20, "correction_coef": 1, "detach_advantages": False}, _SEARCH),
}


def textbook(agent: str, **options: Any) -> dict[str, Any]:
    """``options``, completed with the plain settings of the preset of this name. For another agent, none are added."""
    if agent not in _PRESETS:
        return options
    arguments, network = _PRESETS[agent]
    return arguments | options | {"policy_kwargs": network | options.get("policy_kwargs", {})}
