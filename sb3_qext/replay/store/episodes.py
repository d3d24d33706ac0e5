"""
Which episode each stored step belongs to, and where that episode ends. Two rings say so; here for one env::

    row           0   1   2   3   4   5           episode     0   1   2   3   4   5
    of_step     [ 2 | 3 | 3 | 1 | 1 | 2 ]         last_row  [ - | 4 | 0 | 2 | - | - ]
                          ^   ^                                           ^
                     newest   oldest                                      running

Episode 2 began in row 5 and wrapped around to row 0. Episode 0 has been overwritten. An env has at most as many stored
episodes as rows, so a number is free again by the time that its turn comes. With several envs both rings are
interleaved: the slots and the episode numbers of an env are those that leave it as their remainder.

Logged steps fill the first rows and are never overwritten, so their episodes keep the first numbers.
"""

import numpy as np

from sb3_qext.replay.store.columns import Column

#: Up to this many envs, a loop over them is quicker than NumPy.
FEW_ENVS = 12


class RunningEpisodes:
    """Keeps both rings as steps arrive. The last rows of the running episodes are written only by :meth:`mark`."""

    def __init__(self, n_rows: int, n_envs: int) -> None:
        self.n_rows, self.n_envs = n_rows, n_envs
        #: How many of the first rows are logged
        self.n_logged_rows = 0
        self.of_step = Column((n_rows * n_envs,), np.int32)
        self.last_row = Column((n_rows * n_envs,), np.int32)
        #: The envs whose next step begins an episode, in order
        self.starting = list(range(n_envs))
        self._by_row = self.of_step.array.reshape(n_rows, n_envs)
        self._running = np.arange(-n_envs, 0, dtype=np.int32)  # negative before an env's first step
        # A single number is read and written much faster through a memoryview.
        self._running_view, self._last_row_view = self._running.data, self.last_row.array.data

    def add(self, row: int, starting: list[int], ended: list[int]) -> None:
        """
        Number the steps of a new row.

        :param starting: The envs whose episode begins in this row
        :param ended: The envs whose episode ends in it
        """
        if len(starting) > FEW_ENVS:
            envs = np.array(starting)
            episodes = self._running[envs]
            self.last_row.array[episodes[episodes >= 0]] = (row - 1) % self.n_rows
            following = (episodes + self.n_envs) % (self.n_rows * self.n_envs)
            self._running[envs] = np.maximum(following, self.n_logged_rows * self.n_envs + envs)
        else:
            for env in starting:
                if (episode := self._running_view[env]) >= 0:
                    self._last_row_view[episode] = (row - 1) % self.n_rows
                number = (episode + self.n_envs) % (self.n_rows * self.n_envs)
                self._running_view[env] = max(number, self.n_logged_rows * self.n_envs + env)
        self._by_row[row] = self._running
        self.starting = ended

    def extend(self, first_row: int, ends: np.ndarray) -> None:
        """
        Number the steps of many new rows, in a ring that they do not fill.

        :param ends: ``(rows, n_envs)``, whether an episode ends with each step
        """
        envs = np.arange(self.n_envs)
        begins = np.vstack([np.isin(envs, self.starting), ends[:-1]])
        last_used = np.maximum(self._running, (self.n_logged_rows - 1) * self.n_envs + envs)
        numbers = self._by_row[first_row : first_row + len(ends)] = last_used + begins.cumsum(0) * self.n_envs
        self.last_row.array[numbers[ends]] = first_row + ends.nonzero()[0]
        self._running[:], self.starting = numbers[-1], np.flatnonzero(ends[-1]).tolist()

    def close(self, newest_row: int) -> None:
        """Let the running episodes end at the newest row for good, since the next row is not the one after it."""
        self.mark(newest_row)
        self._running -= self.n_rows * self.n_envs  # negative, so add() leaves them alone, but the same in the ring

    def mark(self, newest_row: int) -> None:
        """Let the running episodes end at the newest row, for now."""
        self.last_row.array.put(self._running, newest_row)

    def resume(self, newest_row: int) -> None:
        """Go on from rings that have been filled from outside."""
        self._running[:] = self._by_row[newest_row]

    def are_last(self, slots: np.ndarray) -> np.ndarray:
        """Whether each of these steps is the last stored one of its episode."""
        return self.last_row.array[self.of_step.array[slots]] == slots // self.n_envs

    def renumber(self, rows: np.ndarray, ends: np.ndarray) -> None:
        """
        Write both rings anew.

        :param rows: The filled rows, from the oldest to the newest
        :param ends: ``(len(rows), n_envs)``, whether an episode ends with each step
        """
        numbers = (ends.cumsum(0) - ends) * self.n_envs + np.arange(self.n_envs)
        if 0 < (n_logged := self.n_logged_rows) < len(rows):
            numbers[n_logged:] += (n_logged - ends[:n_logged].sum(0)) * self.n_envs
        self._by_row[rows] = numbers
        self.last_row.array[numbers[ends]] = rows[ends.nonzero()[0]]
        self._running[:] = numbers[-1] if len(rows) else np.arange(-self.n_envs, 0)
