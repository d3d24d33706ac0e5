"""Search spaces for ``-optimize``. The Zoo prunes no error of a constructor, so every sample must be valid."""

import inspect
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sb3_qext.core.arguments import resolve
from sb3_qext.replay.buffer import StepBuffer
from sb3_qext.zoo.agents import AGENTS

if TYPE_CHECKING:
    from optuna import Trial

#: The settings that a trial starts from. The Zoo hands them to no sampler.
BASE_SETTINGS: ContextVar[dict[str, Any]] = ContextVar("base_settings")

_LAYERS = {"small": [64, 64], "medium": [128, 128], "large": [256, 256]}


def sample(algo: str, trial: "Trial", n_actions: int, n_envs: int, additional_args: dict) -> dict[str, Any]:
    """The settings of one trial. After ``algo``, the arguments are those of the Zoo's samplers."""
    from sb3_qext.zoo.config import as_objects  # it imports the Zoo's module that is being patched with this one

    defaults = {name: each.default for name, each in inspect.signature(AGENTS[algo]).parameters.items()}
    base = defaults | BASE_SETTINGS.get({})
    trial.suggest_float("learning_rate", 1e-5, 3e-3, log=True)
    trial.suggest_categorical("learning_rate_decays", [False, True])
    trial.suggest_int("batch_size_pow", *((2, 6) if algo == "pcl" else (5, 8)))  # PCL counts sequences
    if base.get("gamma") != 0:  # which is regression, another method
        trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
    if base.get("policy") != "CnnPolicy":
        trial.suggest_categorical("net_arch", list(_LAYERS))

    if algo in ("qtopt", "pcl", "c_learning"):
        trial.suggest_float("tau", 1e-3, 0.05, log=True)
    else:
        trial.suggest_int("target_update_interval", 10, 10_000, log=True)
    if _takes_random_actions(base):
        if "exploration_fraction" in defaults:
            trial.suggest_float("exploration_fraction", 0.01, 0.5)
        trial.suggest_float("exploration_final_eps", 0.0, 0.2)
    if base.get("prioritized_replay"):
        trial.suggest_float("priority_alpha", 0.2, 0.8)
    if algo != "c_learning" and _allows_windows(algo, base):
        trial.suggest_int("n_steps", *((2, 30) if algo == "pcl" else (1, 5)))

    chosen = convert(trial.params)
    return as_objects(chosen | {"policy_kwargs": merge(base, chosen)["policy_kwargs"]})


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """From the parameters that Optuna stores to settings."""
    settings = dict(sampled_params)
    if settings.pop("learning_rate_decays", False):
        settings["learning_rate"] = f"lin_{settings['learning_rate']}"
    if "target_update_interval" in settings:  # a soft target that moved so seldom would hardly move at all
        settings["tau"] = 1.0
    if "one_minus_gamma" in settings:
        settings["gamma"] = 1 - settings.pop("one_minus_gamma")
    if "batch_size_pow" in settings:
        settings["batch_size"] = 2 ** settings.pop("batch_size_pow")
    settings["policy_kwargs"] = {"net_arch": list(_LAYERS[settings.pop("net_arch")])} if "net_arch" in settings else {}
    return settings


def merge(base: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """``base`` with a trial's settings. The Zoo would replace ``policy_kwargs`` whole."""
    policy_kwargs = (base.get("policy_kwargs") or {}) | chosen["policy_kwargs"]
    return base | chosen | {"policy_kwargs": policy_kwargs}


def _takes_random_actions(base: dict[str, Any]) -> bool:
    starts_at_final_eps = base.get("exploration_fraction") == 0
    return bool(base.get("exploration_final_eps") or (base.get("exploration_initial_eps") and not starts_at_final_eps))


def _allows_windows(algo: str, base: dict[str, Any]) -> bool:
    if algo == "pcl" and base.get("loss") == "cross_entropy" and not base.get("detach_advantages"):
        return False
    return issubclass(resolve("replay_buffer_class", base.get("replay_buffer_class")) or StepBuffer, StepBuffer)
