"""The migration of a model's file from format 1, which held the model's ``__dict__`` under its private names."""

import base64
import io
import pickle
import re
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from sb3_qext.nn.encoders import ImpalaEncoder

# The modules that a file may name, such as that of its feature extractor, and where they are now
_MOVED = {
    **{f"common.{name}": f"core.{name}" for name in ("actions", "normalization", "observations")},
    **{f"common.{name}": f"nn.{name}" for name in ("encoders", "layers", "losses")},
    "common.masks": "vec_env.masks",
    "common.policy": "learner.policy",
    "common.q_policy": "learner.q.policy",
}
_SERIALIZED = ":serialized:"
_STREAMS = re.compile(r"q_net(_target)?\.(trunk|action_stream)\.")
_SCORER = re.compile(r"^(q_net\w*)\.(?=(state_layer|action_layer|activation|joint)\.)")
_PLAIN = re.compile(r"q_net(_target)?\.q_net\.")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_moved(f"{module}.").removesuffix("."), name)


#: For ``th.load``, in a file that may name a module which has moved
PICKLE_MODULE = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)


def moved_objects(data: dict[str, Any], replaced: Collection[str]) -> dict[str, Any]:
    """Unpickle those entries of a file's JSON that name a module which has moved."""
    pickles = {
        name: base64.b64decode(entry[_SERIALIZED])
        for name, entry in data.items()
        if isinstance(entry, dict) and _SERIALIZED in entry and name not in replaced
    }
    return {name: _Unpickler(io.BytesIO(raw)).load() for name, raw in pickles.items() if b"sb3_qext.common" in raw}


def migrate_state(old: dict[str, Any]) -> dict[str, Any]:
    """The state of format 2. The entries that SB3 keeps under private names are renamed later."""
    state = {name: _moved(value) for name, value in old.items()}
    for name in ("_held_out", "_bootstraps"):
        state.pop(name, None)
    state["normalization"] = state.pop("_statistics")
    state["state/env"] = {"masked": state.pop("_masked"), "transposed": state.pop("_transposed")}
    state["state/generators"] = state.pop("_generator_state") | {"pool_sizes": {}}
    state["state/clock"] = {
        "env_steps": state.pop("_clock"),
        "progress": state.pop("_progress"),
        "open_step": state.pop("_open_step"),
        "offline": state.pop("_offline"),
        "paused": dict(zip(("steps", "planned_steps", "progress"), state.pop("_other_run"), strict=True)),
    }
    if state["state/clock"]["open_step"]:  # it was counted as it began, and is now counted when learning goes on
        state["state/clock"]["env_steps"] -= state["n_envs"]
    n_updates = state["_n_updates"]
    state["state/target_moves"] = {
        "q_net_target": state.pop("_last_sync", 0),
        "q_net_lagged": state.pop("_last_snapshot", 0),
        "critic_target": n_updates - n_updates % state["target_update_interval"],
    }
    if "max_ratio" in state:  # a CLearning, which only its actor's noise made explore
        state["exploration_final_eps"] = 0
    state["preferred_policy_kwargs"] = {}
    state["policy_kwargs"] = migrate_policy_kwargs(state["policy_kwargs"])
    return state


def migrate_parameters(old: dict[str, Any], policy: Any) -> dict[str, Any]:
    """The state dicts of format 2. Its optimiser holds frozen parameters too."""
    parameters, optimizer = policy.optimizer.param_groups[0]["params"], old["policy.optimizer"]
    places = [place for place, parameter in enumerate(parameters) if parameter.requires_grad]
    if [len(group["params"]) for group in optimizer["param_groups"]] == [len(places)]:
        optimizer = {
            "state": {places[number]: state for number, state in optimizer["state"].items()},
            "param_groups": [optimizer["param_groups"][0] | {"params": list(range(len(parameters)))}],
        }
    return old | {"policy": migrate_weights(old["policy"], policy), "policy.optimizer": optimizer}


def migrate_weights(old: dict[str, Any], policy: Any) -> dict[str, Any]:
    """A policy's state dict of format 2. Its heads know the rewards' size, and some layers have other names."""
    own = policy.state_dict()
    added = {name: each for name, each in own.items() if ".head.reward_scale." in name}
    added |= {
        name: each.new_ones(()) for name, each in own.items() if name.endswith((".head.unit", ".head.holds_values"))
    }
    plain, layers = [name for name in own if _PLAIN.match(name)], [name for name in old if _STREAMS.match(name)]
    renamed = dict(zip(layers, plain, strict=True)) if len(plain) == len(layers) else {}
    return added | {renamed.get(name, _SCORER.sub(r"\1.scorer.", name)): each for name, each in old.items()}


def migrate_policy_kwargs(old: dict[str, Any]) -> dict[str, Any]:
    """Spell out each default that has changed since, so that the model keeps its network and its loss."""
    policy_kwargs = {name: _moved(each) for name, each in old.items()}
    if policy_kwargs.get("head") in ("quantile", "implicit") and policy_kwargs.get("huber_kappa") is None:
        policy_kwargs["huber_kappa"] = 1
    extractor = policy_kwargs.get("features_extractor_class")
    if extractor is ImpalaEncoder or re.fullmatch(r"sb3_qext\b.*\bImpalaEncoder", str(extractor)):
        given = policy_kwargs.get("features_extractor_kwargs") or {}
        policy_kwargs["features_extractor_kwargs"] = given | {"channels_last": False}
    return policy_kwargs


def _moved(value: Any) -> Any:
    """A dotted path as it is now. Any other value stays."""
    for old, new in _MOVED.items() if isinstance(value, str) else ():
        if value.startswith(f"sb3_qext.{old}."):
            return value.replace(old, new, 1)
    return value
