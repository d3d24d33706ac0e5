"""Follows offline training on episodes that it does not see."""

import math
import os
import pathlib
import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext.core.arguments import COUNT, COUNT_OR_ZERO, FRACTION, OrNone
from sb3_qext.core.generators import Generators
from sb3_qext.core.observations import Arrays
from sb3_qext.core.structures import join_parts
from sb3_qext.datasets import Dataset
from sb3_qext.nn.losses import td_target
from sb3_qext.offline.chain import EndlessReturnError
from sb3_qext.offline.estimate import ReturnEstimate, discount_of, evaluate
from sb3_qext.offline.pairs import Pairs, read_log, row_hashes
from sb3_qext.replay.buffer import StepBuffer
from sb3_qext.replay.logged import take

# The most episodes of the buffer that are compared with the held-out ones
_MAX_COMPARED = 20_000


class OfflineEvalCallback(BaseCallback):
    """
    Logs what held-out episodes say of the policy, under ``held_out/``: :func:`estimate_return`, the model's TD error,
    and how often it takes the logged action. It needs no env.

    :param held_out: Episodes that are not in the buffer, such as the second part of :meth:`Dataset.split`
    :param eval_freq: The number of updates between evaluations, or in ``learn()`` of steps of all envs together
    :param best_model_save_path: A folder for ``best_model.zip``: of the policies that the episodes cover, the one with
        the highest estimate
    :param gradient_steps: As in :func:`estimate_return`
    :param verbose: With 1, each estimate is printed
    :param gamma: The discount factor of the estimate; by default the model's
    """

    def __init__(
        self,
        held_out: Any,
        eval_freq: int = 10_000,
        best_model_save_path: str | os.PathLike[str] | None = None,
        gradient_steps: int = 4_000,
        verbose: int = 0,
        gamma: float | None = None,
    ) -> None:
        super().__init__(verbose)
        self.held_out, self.best_model_save_path = held_out, best_model_save_path
        self.eval_freq = COUNT.check("eval_freq", eval_freq)
        self.gradient_steps = COUNT_OR_ZERO.check("gradient_steps", gradient_steps)
        self.gamma = OrNone(FRACTION).check("gamma", gamma)
        #: Each :class:`ReturnEstimate` so far, by the step at which it was made
        self.estimates: dict[int, ReturnEstimate] = {}
        self.best_value = -math.inf

    def _on_training_start(self) -> None:
        self.held_out = read_log(self.model, self.held_out)
        buffer = getattr(self.model, "replay_buffer", None)
        if isinstance(buffer, StepBuffer) and buffer.n_logged and _is_in_buffer(self.held_out, buffer):
            warnings.warn(
                "Most of the held-out episodes are in the replay buffer too, so their figures flatter the model. "
                "Set them aside before loading: training, held_out = dataset.split().",
                stacklevel=2,
            )

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        model = self.model
        pairs = Pairs(model, self.held_out, deterministic=True)
        try:
            estimate = evaluate(pairs, discount_of(model, self.gamma), self.gradient_steps, Generators(0, model.device))
        except EndlessReturnError as error:  # that is no reason to lose the run
            warnings.warn(f"OfflineEvalCallback has made no estimate. {error}", stacklevel=2)
            return True
        self.estimates[self.num_timesteps] = estimate
        figures = estimate._asdict() | {"action_agreement": pairs.agreement()}
        if hasattr(model, "q_values"):
            figures["td_error"] = _td_error(model, pairs, discount_of(model, None))
        for name, figure in figures.items():
            self.logger.record(f"held_out/{name}", figure)
        self.logger.dump(self.num_timesteps)
        if self.verbose >= 1:
            print(f"At step {self.num_timesteps:,}: {estimate}")
        if estimate.is_covered and estimate.value > self.best_value:
            self.best_value = estimate.value
            if self.best_model_save_path is not None:
                model.save(pathlib.Path(self.best_model_save_path, "best_model.zip"))
        return True


def _td_error(model: Any, pairs: Pairs, gamma: float) -> float:
    """The mean absolute error of the model's own values over one step, in the unit of the rewards that it learns."""
    log, taken, chosen = pairs.dataset, [], []
    for chunk in pairs.chunks():
        chosen.append(model.q_values(pairs.as_seen(chunk)[0], pairs.answers[chunk]))
        if len(steps := chunk[chunk < pairs.n_steps]):
            actions = join_parts(log.action_space, take(log.steps.actions, steps))
            taken.append(model.q_values(pairs.as_seen(steps)[0], actions))
    rewards, discounts = pairs.normalizer.rewards(th.tensor(log.steps.rewards)), th.tensor(gamma * ~pairs.terminated)
    targets = td_target(rewards, discounts, th.from_numpy(np.concatenate(chosen)[pairs.successors]))
    return float(np.abs(targets.numpy() - np.concatenate(taken)).mean())


def _is_in_buffer(dataset: Dataset, buffer: StepBuffer) -> bool:
    """Told by the first steps of episodes, unless those recur anyway, as they do in a task with few states."""

    def hashes(*states: Arrays) -> np.ndarray:
        return row_hashes([each[key] for each in states for key in buffer.layouts])

    buffer.sync()
    store, steps = buffer.store, dataset.steps
    slots = th.arange(store.n_logged, device=store.device)
    firsts = slots[store.preceding(slots, 1) == 0][:_MAX_COMPARED]
    both = (store.read(firsts, successor) for successor in (False, True))
    stored = hashes(*({key: tensor.cpu().numpy() for key, tensor in each.items()} for each in both))
    starts = steps.starts[steps.begins][:_MAX_COMPARED]
    given = hashes(take(steps.observations, starts), steps.outcomes(starts)[0])
    return len(np.unique(stored)) > 0.9 * len(stored) and float(np.isin(given, stored).mean()) > 0.5
