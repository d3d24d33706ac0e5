"""
Registers sb3-qext with the RL Zoo, which has no plugin mechanism, at the moment the Zoo is imported.

A .pth file imports this module in every Python process, so it loads nothing until then.
``SB3_QEXT_NO_HOOK=1`` turns it off.
"""

import os
import sys

# What to call in sb3_qext.zoo.registration after each of the Zoo's modules has run
_STEPS = {"rl_zoo3.utils": "register_agents", "rl_zoo3.exp_manager": "register_manager"}


class _ZooFinder:
    def find_spec(self, name: str, path: "list[str] | None", target: object = None) -> object:
        if name not in _STEPS:
            return None
        from importlib.machinery import PathFinder
        from types import ModuleType

        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(_STEPS[name])

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _register(step: str) -> None:
    import importlib.util
    import warnings

    if importlib.util.find_spec("sb3_qext") is None:  # an editable install whose checkout has moved
        return
    try:
        getattr(importlib.import_module("sb3_qext.zoo.registration"), step)()
    except Exception as error:  # the Zoo's own algorithms must still run
        warnings.warn(f"sb3-qext could not register with the RL Zoo: {error!r}", stacklevel=1)


if os.environ.get("SB3_QEXT_NO_HOOK", "") in ("", "0"):
    sys.meta_path.insert(0, _ZooFinder())  # type: ignore[arg-type]
