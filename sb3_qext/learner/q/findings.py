"""Whether the env has yet given anything to learn from. Automatic exploration follows that."""

from dataclasses import dataclass

import numpy as np

from sb3_qext.core.infos import ArrayInfos, Infos, timed_out

# One lucky step is too little to learn from.
_FINDINGS_NEEDED = 3


@dataclass
class Findings:
    """
    A finding is a termination, or a reward other than the first one.

    :param first_reward: That of the first step
    :param count: The number of findings, up to the few that are needed
    :param n_steps: The number of steps that have been searched for them
    :param found_at: The env step at which there were enough
    """

    first_reward: float | None = None
    count: int = 0
    n_steps: int = 0
    found_at: float | None = None

    def observe(self, rewards: np.ndarray, dones: np.ndarray, infos: Infos | ArrayInfos, step: float) -> None:
        """Take note of one step of every env."""
        self.n_steps += len(rewards)
        if self.first_reward is None:
            self.first_reward = rewards[0].item()
        found = rewards != self.first_reward
        if np.count_nonzero(dones):
            found |= dones > timed_out(dones, infos)
        self.count += int(np.count_nonzero(found))
        if self.count >= _FINDINGS_NEEDED:
            self.found_at = step
