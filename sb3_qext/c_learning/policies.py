"""The policies of CLearning."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_qext.c_learning.contrastive import ContrastiveCritic
from sb3_qext.c_learning.networks import Actor, TwinCritics
from sb3_qext.c_learning.scaler import GoalScaler
from sb3_qext.core.actions import BoxActions
from sb3_qext.core.arguments import FLAG, Choice, Range, Rules, check_layers, check_names, own_arguments
from sb3_qext.core.draws import Draws
from sb3_qext.core.observations import Observations
from sb3_qext.learner.action_rule import ActionRule
from sb3_qext.learner.policy import LossTerms, Policy, frozen_copy
from sb3_qext.replay.goals import GoalLayout

Initializer = Callable[[th.Tensor], object]
CRITICS = {"contrastive": ContrastiveCritic, "classifier": TwinCritics}
#: The options that shape only the classifiers
CLASSIFIER_OPTIONS = ("state_arch", "action_arch", "hidden_init", "output_init")


class MlpPolicy(Policy):
    """
    The policy of CLearning, for flat observations. Its arguments are given as ``policy_kwargs``.

    :param net_arch: The widths of the hidden layers of the actor and of the critic, or ``dict(pi=..., qf=...)``. By
        default they are ``[128, 128]``, or ``[256, 256]`` with the classifiers.
    :param state_arch: Layers of each classifier that see only the state and the goal, before the joint ones
    :param action_arch: Layers of each classifier that see only the action, before the joint ones
    :param hidden_init: Fills the weights of each hidden layer of the classifiers in place, as ``torch.nn.init`` does.
        Their biases then start at 0.
    :param output_init: The same, for the classifiers' output layers
    :param min_log_std: The lowest log deviation of the actor's Gaussian, which keeps it exploring
    :param actions_class: A subclass of :class:`BoxActions`, which encodes the env's actions
    :param loss_terms: By name, subclasses of :class:`LossTerm` to add
    :param critic_type: ``"contrastive"`` learns from all pairs of a state and a goal in a batch. ``"classifier"`` is
        the paper's twin networks, which see one goal in each row. Giving any option that shapes those chooses them.
    :param layer_norm: Whether LayerNorm comes before the activation of each hidden layer
    :param goal_offsets: Whether the networks also get the desired goal minus the achieved one, if goals are vectors
    :param action_rule: A subclass of :class:`ActionRule`, which explores
    :param goal_layout: Where the goals are. The model supplies it, from its env and its ``replay_buffer_kwargs``.
    """

    actions_type = BoxActions
    target_networks = ("critic_target",)
    rules: ClassVar[Rules] = Policy.rules | {
        "min_log_std": Range(-20, 2),
        "critic_type": Choice(tuple(CRITICS)),
        "layer_norm": FLAG,
        "goal_offsets": FLAG,
    }
    importable: ClassVar[tuple[str, ...]] = (*Policy.importable, "hidden_init", "output_init")

    hidden_init: Initializer | None
    output_init: Initializer | None
    min_log_std: float
    critic_type: str
    layer_norm: bool
    goal_offsets: bool

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | str | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] | str = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        state_arch: list[int] | None = None,
        action_arch: list[int] | None = None,
        hidden_init: Initializer | str | None = None,
        output_init: Initializer | str | None = None,
        min_log_std: float = -2.0,
        actions_class: Callable[[spaces.Space], BoxActions] | str | None = None,
        loss_terms: LossTerms | None = None,
        critic_type: str = "classifier",
        layer_norm: bool = False,
        goal_offsets: bool = False,
        action_rule: Callable[[], ActionRule] | str | None = None,
        goal_layout: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(**own_arguments(locals()))

    def act(self, observations: Observations, draws: Draws | None) -> th.Tensor:
        return self.actor(self.scaler(self.scaler.unnormalize(observations)), draws)

    def density_ratio(self, observations: Observations, actions: th.Tensor) -> th.Tensor:
        """For actions in [-1, 1]. Of twins, the smaller ratio counts."""
        return self.critic(self.scaler(self.scaler.unnormalize(observations)), actions).amin(0).exp()

    def _build(self) -> None:
        given = self.options["net_arch"]
        widths = [128, 128] if self.critic_type == "contrastive" else [256, 256]
        given = widths if given is None else given
        layers = {"pi": widths, "qf": widths} | (given if isinstance(given, dict) else {"pi": given, "qf": given})
        check_names(layers, ["pi", "qf"], "net_arch")
        if self.critic_type != "classifier" and (
            misplaced := [name for name in CLASSIFIER_OPTIONS if self.options[name]]
        ):
            raise ValueError(f"{misplaced[0]} belongs to critic_type='classifier', but got {self.critic_type!r}.")

        self.goals = GoalLayout(self.observation_space, **self.options["goal_layout"] or {})
        self.scaler = GoalScaler(self.observation_space)
        self.actor = Actor(self, check_layers("net_arch", layers["pi"]))
        self.critic = CRITICS[self.critic_type](self, check_layers("net_arch", layers["qf"]))
        self.critic_target = frozen_copy(self.critic)


class CnnPolicy(MlpPolicy):
    """Images carry their goals in a Dict, so they need :class:`MultiInputPolicy`. This name exists to say so."""

    convolutional = True


class MultiInputPolicy(MlpPolicy):
    """For goal Dicts. It takes the arguments of :class:`MlpPolicy`."""
