"""The base of the Q-learners."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Image
from stable_baselines3.common.utils import LinearSchedule

from sb3_qext.core.arguments import COUNT, FLAG, FRACTION, NON_NEGATIVE, OrNone, Range, Rules, Steps, choose, resolve
from sb3_qext.core.infos import ArrayInfos, Infos
from sb3_qext.core.normalization import Normalizer, read_statistics
from sb3_qext.core.observations import Observations, image_keys
from sb3_qext.core.purity import is_library_code, overrides
from sb3_qext.learner.learner import Learner
from sb3_qext.learner.memory.policy import RecurrentPolicy
from sb3_qext.learner.memory.source import SequenceSource, check_serves_sequences
from sb3_qext.learner.metrics import TEXT_FORMATS
from sb3_qext.learner.objective import MAIN_TERM, LossTerm
from sb3_qext.learner.options import choose_pace
from sb3_qext.learner.persistence import SavedModel
from sb3_qext.learner.q import schedules
from sb3_qext.learner.q.diagnosis import Diagnosis
from sb3_qext.learner.q.findings import Findings
from sb3_qext.learner.q.policy import QFunction, QPolicy
from sb3_qext.learner.q.target_rules import TARGET_RULES, TargetRule
from sb3_qext.learner.q.td import QPass, QSettings, TemporalDifference
from sb3_qext.learner.q.value_range import fit_head_to_rewards, follows_rewards
from sb3_qext.learner.target_network import copy_buffers
from sb3_qext.nn.losses import SCALAR_LOSSES, ScalarLoss
from sb3_qext.replay.batch import Batch
from sb3_qext.replay.buffer import StepBuffer
from sb3_qext.replay.sources import BatchSource, Needs
from sb3_qext.vec_env.backlog import Row

_N_HELD_OUT = 32
_REVIEW_BATCH_SIZE = 512
# The updates between scans of all stored rewards, which find the rare large ones sooner than batches do
_SCAN_INTERVAL = 1_000
_FADING_INTERVAL = 256  # env steps


class _AutomaticExploration(LinearSchedule):
    """The schedule of ``exploration_fraction=None``. It is asked for a point in the model's life, not in the run."""


class QLearner(Learner):
    """Adds a target network, the schedule of ε, priorities and diagnostics."""

    settings_class: ClassVar[type[QSettings]] = QSettings
    pass_class: ClassVar[type[QPass]] = QPass
    followed: ClassVar[dict[str, str]] = {"q_net_target": "q_net"}
    #: What each name of ``target_mode`` stands for
    target_rules: ClassVar[dict[str, type[TargetRule]]] = TARGET_RULES
    rules: ClassVar[Rules] = Learner.rules | {
        "exploration_fraction": OrNone(Range(0)),
        "exploration_initial_eps": FRACTION,
        "n_steps": OrNone(COUNT),
        "target_update_interval": Steps(0),
        "exploration_final_eps": FRACTION,
        "max_grad_norm": Range(0, open_low=True),
        "prioritized_replay": FLAG,
        "priority_alpha": FRACTION,
        "priority_beta": FRACTION,
        "conservatism": NON_NEGATIVE,
    }

    policy: QPolicy
    target_mode: str | type[TargetRule]
    loss: str | ScalarLoss | None
    exploration_fraction: float | None
    exploration_initial_eps: float
    exploration_final_eps: float
    prioritized_replay: bool
    priority_alpha: float
    priority_beta: float
    conservatism: float

    @property
    def q_net(self) -> QFunction:
        """The online network."""
        return self.policy.q_net

    @q_net.setter
    def q_net(self, network: QFunction) -> None:
        self.policy.q_net = network
        self.policy.forget_modes()

    @property
    def q_net_target(self) -> QFunction:
        """The target network."""
        return self.policy.q_net_target

    @q_net_target.setter
    def q_net_target(self, network: QFunction) -> None:
        self.policy.q_net_target = network

    @property
    def current_priority_beta(self) -> float:
        """The exponent of the importance weights, on its way from ``priority_beta`` to 1."""
        return self.priority_beta + (1 - self.priority_beta) * min(self._clock.progress, 1)

    @property
    def bootstraps(self) -> bool:
        """Whether targets value the next state at all."""
        return self.gamma > 0

    def _validate(self) -> None:
        super()._validate()
        self._resolve_settings({"target_mode": self.target_mode, "loss": self.loss})
        is_logit = self.loss == "cross_entropy"
        if self.policy_kwargs.setdefault("logit_output", is_logit) != is_logit:
            raise ValueError(f"loss={self.loss!r} does not fit this network: only 'cross_entropy' trains a logit.")

    def _choose_arguments(self) -> dict[str, Any]:
        chosen, policy = super()._choose_arguments(), self.policy_class
        if isinstance(policy, type) and issubclass(policy, RecurrentPolicy):  # each sample is a whole sequence
            chosen |= choose_pace(self.train_freq, self.gradient_steps, self.n_envs, policy.steps_per_update)
            chosen |= {"batch_size": policy.batch_size} if self.batch_size is None else {}
        return chosen

    def _resolve_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        own_loss = "mse" if self.policy_kwargs.get("normalize_values") else "huber"
        return given | {
            "target_mode": choose("target_mode", given["target_mode"], self.target_rules),
            "loss": choose("loss", given["loss"] or own_loss, SCALAR_LOSSES),
        }

    def _setup_model(self) -> None:
        super()._setup_model()
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        fraction = 1 if self.exploration_fraction is None else self.exploration_fraction
        kind = _AutomaticExploration if self.exploration_fraction is None else LinearSchedule
        self.exploration_schedule = kind(start if fraction else end, end, fraction or math.inf)
        self._findings, self._diagnosis = Findings(), Diagnosis()
        #: States whose values are logged. They are training data, so they are never saved.
        self._held_out: Observations | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "exploration_schedule", "_held_out", "_findings", "_diagnosis"]

    def _state_of_parts(self) -> dict[str, Any]:
        return super()._state_of_parts() | {"state/findings": dataclasses.asdict(self._findings)}

    def _restore(self, saved: SavedModel, continue_generators: bool) -> None:
        super()._restore(saved, continue_generators)
        self._findings = Findings(**saved.state.get("state/findings", {}))
        self._apply_conservatism()

    def _has_images(self) -> bool:
        return bool(image_keys(self.observation_space) or getattr(self.policy_class, "convolutional", False))

    def _preferred_policy_kwargs(self) -> dict[str, Any]:
        preferred, given = super()._preferred_policy_kwargs(), self.policy_kwargs
        if preferred and issubclass(self.policy_class, RecurrentPolicy):
            preferred = self.policy_class.preferred_kwargs | preferred
        extractor = resolve("features_extractor_class", given.get("features_extractor_class"))
        may_want_raw_inputs = extractor and not is_library_code(extractor)
        trains_itself = overrides(self, Learner, "train")  # and may never run the code that finds the scales
        has_own_scale = given.get("head", "scalar") != "scalar" or self.loss not in (None, "mse")
        unfit = {
            "normalize_observations": trains_itself or may_want_raw_inputs,
            "normalize_values": trains_itself or has_own_scale,
            "action_rule": self.exploration_fraction is not None,  # a schedule of ε then means what it does in SB3
            "initial_sigma": not given.get("noisy"),
            "net_arch": getattr(self.policy_class, "convolutional", True),
        }
        return {name: value for name, value in preferred.items() if not unfit.get(name)}

    def _note_step(
        self, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: Infos | ArrayInfos, row: Row | None
    ) -> None:
        if self._findings.found_at is None and row is not None:
            self._findings.observe(*row[3:6], self._clock.env_steps)
        if self._logger.output_formats:
            self._diagnosis.follow(
                self._last_obs, actions, float(rewards[0]), infos[0] if dones[0] else None, self.gamma
            )
        if (support := self.policy.support) is not None and self._clock.env_steps % _FADING_INTERVAL < self.n_envs:
            support.fade(max(_FADING_INTERVAL, self.n_envs))
            self._apply_conservatism()

    def _begin(self, callback: BaseCallback, n_updates: float) -> None:
        self._apply_conservatism(anew=self._clock.offline)
        super()._begin(callback, n_updates)
        self._diagnosis.drop_running_episode()
        if self._clock.offline and self._findings.found_at is None:  # the log has done the searching
            self._findings.found_at = self._clock.env_steps
        scaler = self.q_net.scaler
        self._loop.is_blind = scaler is not None and not scaler.n_batches and self.gradient_steps != 0

    def _apply_conservatism(self, anew: bool = False) -> None:
        """Give the support its strength, and remove it if it has none. ``anew`` adds one, or undoes its fading."""
        policy = self.policy
        unfaded = 0.0
        if anew:
            unfaded = 1.0
        elif policy.support is not None:
            unfaded = policy.support.unfaded.item()
        strength = unfaded * NON_NEGATIVE.check("conservatism", self.conservatism)
        if (strength > 0) != (policy.support is not None):
            with self._generators.as_global():
                policy.keep_to_support(strength > 0)
            self._execution.forget()
        if policy.support is not None:
            policy.support.unfaded.fill_(unfaded)
            policy.support.strength.fill_(strength)

    def _end(self) -> None:
        super()._end()
        self._record_exploration_rate()
        # For predict(), as at the end of a schedule over the run
        if isinstance(self.exploration_schedule, _AutomaticExploration):
            self.exploration_rate = self.exploration_final_eps

    def _check_health(self) -> None:
        if (rewards := self._stored_rewards()) is None:
            return
        findings, lowest, highest = self._findings, float(rewards.min()), float(rewards.max())
        if not findings.count and lowest == highest and not self._clock.offline:
            self._diagnosis.check_findings(findings.n_steps, findings.first_reward)
        if self._held_out is not None and isinstance(self.target_mode, str) and self.target_mode != "munchausen":
            with th.no_grad():
                self._diagnosis.check_values(self._held_out_value(self._held_out), lowest, highest, self.gamma)

    def _automatic_learning_rate(self) -> float:
        return schedules.learning_rate(self._n_updates)

    def _needs(self) -> Needs:
        alpha = self.priority_alpha if self.prioritized_replay else None
        needs = super()._needs()._replace(priority_alpha=alpha)
        if self.n_steps is not None:
            return needs._replace(n_steps=self.n_steps)
        knows_greedy = self._plain_buffer() is not None and not self._clock.offline
        return needs._replace(n_steps=schedules.WINDOW, greedy_only=True) if knows_greedy else needs._replace(n_steps=1)

    def _check_buffer(self, buffer: ReplayBuffer) -> None:
        if self.policy.is_recurrent:
            check_serves_sequences(buffer, resolve("batch_source", self.batch_source))
        super()._check_buffer(buffer)

    def _source_class(self, buffer: ReplayBuffer) -> Callable[..., BatchSource]:
        if not isinstance(policy := self.policy, RecurrentPolicy):
            return super()._source_class(buffer)
        source = resolve("batch_source", self.batch_source) or SequenceSource
        return functools.partial(source, sequence_length=policy.sequence_length, burn_in=policy.burn_in)

    def _plain_buffer(self) -> StepBuffer | None:
        """The buffer, if batches hold its steps as they were stored, with no goals or sampling of anyone's own."""
        buffer = self.replay_buffer
        return buffer if type(buffer) is StepBuffer and "sample" not in vars(buffer) and not self.batch_source else None

    def _stored_rewards(self) -> np.ndarray | None:
        """By slot, if they are those that batches hold."""
        buffer = self._plain_buffer()
        is_raw = buffer is not None and not getattr(self._vec_normalize_env, "norm_reward", False)
        return buffer.stored_rewards() if buffer is not None and is_raw else None

    def _loss_terms(self) -> dict[str, LossTerm]:
        return {MAIN_TERM: TemporalDifference()}

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        clock = self._clock
        if isinstance(self.exploration_schedule, _AutomaticExploration):
            left = schedules.exploration_left(clock.env_steps, self._findings)
        else:
            left = 1 - clock.progress
        self.exploration_rate = self.exploration_schedule(left)
        if self._loop.runs_users_code:  # which may read it at any step
            self._record_exploration_rate()
        period = (self.target_update_interval // self.n_envs or 1) * self.n_envs  # whole steps of all envs, as in SB3
        if clock.env_steps - self._targets["q_net_target"].last_move >= period:
            self._follow("q_net_target", clock.env_steps, period, self.tau, version=self._n_updates)

    def _record_exploration_rate(self) -> None:
        if not self._clock.offline and hasattr(self, "_logger"):
            self._logger.record("rollout/exploration_rate", self.exploration_rate)

    def _importance_exponent(self) -> float:
        return self.current_priority_beta

    def _review(self, source: BatchSource) -> None:
        if self._held_out is None:
            self._hold_out_states()
        networks = [self.q_net, *(getattr(self.policy, name) for name in self._targets)]
        scaler, fits_head = self.q_net.scaler, follows_rewards(self.q_net.head)
        if scaler is None and not fits_head:
            return
        batch = source.draw_now(_REVIEW_BATCH_SIZE)
        if scaler is not None:
            scaler.update(_first_states(batch))
            for network in networks[1:]:
                copy_buffers(scaler, network.get_submodule("scaler"))
        if fits_head:
            stored = None if self._n_updates % _SCAN_INTERVAL else self._stored_rewards()
            fit_head_to_rewards(networks, self.policy.optimizer, batch, source.buffer.size() * self.n_envs, stored)

    def _hold_out_states(self) -> None:
        streams, raw = self._generators.state(), self._new_source(_N_HELD_OUT, normalizer=None)
        raw.refresh(self.gamma, self.current_priority_beta)
        self._held_out = {key: states.clone() for key, states in _first_states(raw.draw_now(_N_HELD_OUT)).items()}
        if self._n_updates:  # a loaded model draws them again, which must not shift its run
            self._generators.restore(streams)

    def _record_rollout(self) -> None:
        self._diagnosis.record_return_gap(self.policy, self.logger)
        self._record_exploration_rate()

    def _record_diagnostics(self, pictures: bool) -> None:
        if self.prioritized_replay:
            self.logger.record("train/priority_beta", self.current_priority_beta)
        if self._held_out is None:
            return
        self.logger.record("train/held_out_max_q", self._held_out_value(self._held_out))
        for key in self.policy.image_keys if pictures else []:
            image = _picture(self._held_out[key][self._n_updates % _N_HELD_OUT].cpu())
            self.logger.record(f"inputs/{key or 'image'}", image, exclude=TEXT_FORMATS)

    def _held_out_value(self, states: Observations) -> float:
        normalizer = Normalizer(read_statistics(self._vec_normalize_env), self.device)
        return self.policy.state_values(normalizer.observations(states)).mean().item()


def _first_states(batch: Batch) -> Observations:
    """Where each window starts."""
    is_sequence = batch.preceding is not None
    return {key: states[:, 0] if is_sequence else states for key, states in batch.observations.items()}


def _picture(channels: th.Tensor) -> Image:
    """Anything but a colour image is shown as its channels side by side."""
    return Image(channels, "CHW") if len(channels) == 3 else Image(th.cat(channels.unbind(), dim=1), "HW")
