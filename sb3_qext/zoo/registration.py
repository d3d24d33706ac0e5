"""
Everything that is changed inside ``rl_zoo3``.

The start-up hook calls this module while the Zoo is half imported, so the Zoo is imported only inside functions.
"""

import functools
import importlib
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from sb3_qext.zoo.agents import AGENTS
from sb3_qext.zoo.goals import with_goal_buffer
from sb3_qext.zoo.playback import noting_the_model, with_our_test_envs
from sb3_qext.zoo.tuning import convert, sample

_ROBOTICS_ID = re.compile(r"(--env=)?(Fetch|PointMaze|AntMaze|Hand|AdroitHand|FrankaKitchen)\w*-v\d+")
#: For each module, the extra that installs it and the ids that it registers
_EXTRAS = {
    "ale_py": ("atari", re.compile(r"(--env=)?(ALE/\w+-v5|\w+NoFrameskip-v[04])")),
    "gymnasium_robotics": ("robotics", _ROBOTICS_ID),
    "highway_env": ("robotics", re.compile(r"(--env=)?parking-v0")),
}


def register() -> None:
    """Make the seven agents available to the RL Zoo. It may be called at any time, and more than once."""
    register_agents()
    register_manager()


def register_agents() -> None:
    """The part that needs only ``rl_zoo3.utils``."""
    from rl_zoo3.utils import ALGOS

    ALGOS.update(AGENTS)
    _extend("create_test_env", with_our_test_envs)
    _extend("get_model_path", noting_the_model)
    # It takes 0.2 s and prints a notice, so only a command that names one of its envs pays for it.
    if any(map(_ROBOTICS_ID.fullmatch, sys.argv)) and importlib.util.find_spec("gymnasium_robotics"):
        importlib.import_module("gymnasium_robotics")
    _name_missing_extras(sys.argv)


def register_manager() -> None:
    """The part that needs ``rl_zoo3.exp_manager``."""
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    if "__new__" in vars(ExperimentManager):  # by an earlier call, or by the hook during the import above
        return
    for name in AGENTS:
        HYPERPARAMS_SAMPLER[name] = functools.partial(sample, name)
        HYPERPARAMS_CONVERTER[name] = convert
    # Changing the class in place reaches every module that has imported it already.
    manager: Any = ExperimentManager
    manager.__new__ = staticmethod(_new_manager)
    manager.read_hyperparameters = with_goal_buffer(manager.read_hyperparameters)


def _name_missing_extras(arguments: list[str]) -> None:
    """The Zoo says only that the id is not in the registry. This is no error, since another package may hold the id."""
    if "--gym-packages" in arguments or not any(each.removeprefix("--algo=") in AGENTS for each in arguments):
        return
    for module, (extra, pattern) in _EXTRAS.items():
        env_id = next((each.removeprefix("--env=") for each in arguments if pattern.fullmatch(each)), None)
        if env_id and not importlib.util.find_spec(module):
            warnings.warn(
                f"{env_id} needs the extra '{extra}': pip install '.[{extra}]' in the checkout.", stacklevel=1
            )


@functools.cache
def _extend(function: str, extension: Callable[[Any], Any]) -> None:
    """Replace a function of ``rl_zoo3.utils``, once, in each of the Zoo's modules that has imported it."""
    original = getattr(sys.modules["rl_zoo3.utils"], function)
    patched = extension(original)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "rl_zoo3" and vars(module).get(function) is original:
            vars(module)[function] = patched


def _new_manager(cls: type, args: Any = None, algo: str | None = None, *_: Any, **__: Any) -> Any:
    if algo in AGENTS:
        from sb3_qext.zoo.manager import Manager

        if issubclass(Manager, cls):
            cls = Manager
        elif not issubclass(cls, Manager):  # a user's subclass of the Zoo's manager
            cls = type(cls.__name__, (cls, Manager), {})
    return object.__new__(cls)
