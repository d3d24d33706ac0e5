"""
Everything that is changed inside ``rl_zoo3``, which has no plugin mechanism.

Each patch says why it is needed, and first checks that what it patches still looks as expected. The Zoo's own
algorithms pass through them unchanged. The start-up hook runs this module while the Zoo is half imported, so the Zoo
is imported only inside functions.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import huggingface_sb3
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.zoo.agents import AGENTS
from sb3_qext.zoo.envs import OURS
from sb3_qext.zoo.evaluation import has_masks
from sb3_qext.zoo.goals import with_goal_buffer
from sb3_qext.zoo.playback import Playback, create_playback_env
from sb3_qext.zoo.tuning import convert, sample

#: The methods that our manager overrides or calls, with their first parameters
_MANAGER_METHODS = {
    "__init__": "self args algo env_id",
    "setup_experiment": "self",
    "read_hyperparameters": "self",
    "create_envs": "self n_envs eval_env no_log",
    "create_callbacks": "self",
    "learn": "self model",
    "save_trained_model": "self model",
    "objective": "self trial",
    "load_trial": "self storage study_name trial_id",
    "_preprocess_schedules": "hyperparams",
    "_load_pretrained_agent": "self hyperparams env",
}


@functools.cache
def patch_utils(utils: ModuleType) -> None:
    """Patch ``rl_zoo3.utils``, which every command uses. A second call does nothing."""
    _play_runs_as_they_were_evaluated(utils)
    _explain_unfinished_runs(utils)
    _restore_generate_metadata()
    _download_runs_without_a_normalizer()
    utils.ALGOS.update(AGENTS)  # every command looks --algo up here


@functools.cache
def patch_exp_manager(exp_manager: ModuleType) -> None:
    """Patch ``rl_zoo3.exp_manager``, which trains and tunes. A second call does nothing."""
    _use_our_manager(exp_manager.ExperimentManager)
    _offer_the_goal_buffer(exp_manager.ExperimentManager)
    _add_search_spaces(exp_manager)
    _evaluate_trials_with_masks(exp_manager)


def _play_runs_as_they_were_evaluated(utils: ModuleType) -> None:
    """The Zoo's test env knows neither masks, the native Atari env and its protocol, nor a checkpoint's statistics."""
    original = utils.create_test_env
    _expect(original, "env_id n_envs stats_path seed log_dir should_render hyperparams env_kwargs vec_env_cls")

    @functools.wraps(original)
    def create_test_env(*args: Any, **kwargs: Any) -> VecEnv:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        if OURS not in (call.arguments["hyperparams"] or {}):
            return original(*args, **kwargs)
        return create_playback_env(original, call.arguments, _playback_of(sys._getframe(1)))

    _replace_everywhere(original, create_test_env)


def _playback_of(caller: FrameType) -> Playback | None:
    """
    The Zoo's commands are scripts that pass neither their options nor their model to anything that can be patched.

    So both are read from the variables of the script that asks for the env.
    """
    if caller.f_globals.get("__package__") != "rl_zoo3":
        return None
    if missing := {"args", "model_path"} - set(caller.f_locals):
        raise _changed(f"{caller.f_code.co_filename} has no variable {missing.pop()}")
    return Playback(caller.f_locals["args"], caller.f_locals["model_path"])


def _explain_unfinished_runs(utils: ModuleType) -> None:
    """Our stopped runs have a checkpoint and no final model, where the Zoo says only that it has found no model."""
    original = utils.get_model_path
    _expect(original, "exp_id folder algo env_name load_best load_checkpoint load_last_checkpoint")

    @functools.wraps(original)
    def get_model_path(exp_id: int, folder: str, algo: str, env_name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(exp_id, folder, algo, env_name, *args, **kwargs)
        except ValueError as error:
            if algo in AGENTS and not any([*args, *kwargs.values()]):  # the final model was wanted
                with contextlib.suppress(ValueError):
                    _, checkpoint, run = original(exp_id, folder, algo, env_name, load_last_checkpoint=True)
                    error.args = (
                        f"The run in {run} is unfinished. Play it with --load-last-checkpoint, or resume it by "
                        f"training with -i {checkpoint}",
                    )
            raise

    _replace_everywhere(original, get_model_path)


def _restore_generate_metadata() -> None:
    """``rl_zoo3.push_to_hub`` imports ``generate_metadata``, which its dependency has renamed."""
    hub: Any = importlib.import_module("huggingface_sb3.push_to_hub")
    if not hasattr(hub, "generate_metadata"):
        _expect(getattr(hub, "_generate_metadata", None), "model_name env_id mean_reward std_reward")
        hub.generate_metadata = lambda *args: hub._generate_metadata(*args).to_dict()  # the Zoo saves a plain dict


def _download_runs_without_a_normalizer() -> None:
    """``rl_zoo3.load_from_hub`` expects an error of ``requests`` for that missing file, and the hub raises its own."""
    original = huggingface_sb3.load_from_hub
    _expect(original, "repo_id filename")

    @functools.wraps(original)
    def load_from_hub(repo_id: str, filename: str) -> str:
        try:
            return original(repo_id, filename)
        except EntryNotFoundError as error:
            if filename != "vec_normalize.pkl" or isinstance(error, LocalEntryNotFoundError):  # the hub is unreachable
                raise
            import requests  # it takes a tenth of a second, which no other command needs to spend

            raise requests.HTTPError(str(error)) from error

    huggingface_sb3.load_from_hub = load_from_hub
    _replace_everywhere(original, load_from_hub)


def _use_our_manager(zoo_manager: Any) -> None:
    """``train`` names the Zoo's manager itself, so that class has to give an instance of ours for our agents."""
    for name, parameters in _MANAGER_METHODS.items():
        _expect(getattr(zoo_manager, name, None), parameters)

    def new(cls: type, args: Any = None, algo: str | None = None, *_: Any, **__: Any) -> Any:
        if algo in AGENTS:
            from sb3_qext.zoo.manager import Manager

            if issubclass(Manager, cls):
                cls = Manager
            elif not issubclass(cls, Manager):  # a user's subclass of the Zoo's manager keeps its methods
                cls = type(cls.__name__, (cls, Manager), {})
        return object.__new__(cls)

    # Changing the class in place reaches every module that has imported it already.
    zoo_manager.__new__ = staticmethod(new)


def _offer_the_goal_buffer(zoo_manager: Any) -> None:
    """For its own algorithms, the Zoo evaluates a buffer's name where ours do not exist."""
    zoo_manager.read_hyperparameters = with_goal_buffer(zoo_manager.read_hyperparameters)


def _add_search_spaces(exp_manager: ModuleType) -> None:
    """``-optimize`` and ``--trial-id`` look the algorithm up in two tables."""
    _expect(exp_manager.HYPERPARAMS_SAMPLER["dqn"], "trial n_actions n_envs additional_args")
    _expect(exp_manager.HYPERPARAMS_CONVERTER["dqn"], "sampled_params")
    for name in AGENTS:
        exp_manager.HYPERPARAMS_SAMPLER[name] = functools.partial(sample, name)
        exp_manager.HYPERPARAMS_CONVERTER[name] = convert


def _evaluate_trials_with_masks(exp_manager: Any) -> None:
    """A trial builds its evaluation callback in the middle of a long method, and that callback passes no masks."""
    original = exp_manager.TrialEvalCallback
    _expect(original, "eval_env trial")

    class MaskableTrialEvalCallback(original, MaskableEvalCallback):  # type: ignore[misc, valid-type]
        """Reports a trial as the Zoo's callback does, and evaluates it as sb3-contrib's does."""

    def trial_eval_callback(eval_env: VecEnv, *args: Any, **kwargs: Any) -> Any:
        return (MaskableTrialEvalCallback if has_masks(eval_env) else original)(eval_env, *args, **kwargs)

    exp_manager.TrialEvalCallback = trial_eval_callback


def _expect(target: Any, parameters: str) -> None:
    """Refuse to patch a function whose first parameters are not these."""
    found = list(inspect.signature(target).parameters) if callable(target) else []
    if found[: len(parameters.split())] != parameters.split():
        raise _changed(f"{target!r} should take ({parameters}), but takes ({' '.join(found)})")


def _changed(how: str) -> RuntimeError:
    return RuntimeError(f"This RL Zoo is not the one that sb3-qext extends: {how}. Install rl-zoo3>=2.9.2,<2.10.")


def _replace_everywhere(original: Callable, patched: Callable) -> None:
    """Replace a function in each of the Zoo's modules that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "rl_zoo3" and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, patched)
