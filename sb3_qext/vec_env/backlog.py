"""Whole rows of real steps, from envs of which some are idle at each step."""

from typing import Any

import numpy as np

from sb3_qext.core.infos import ArrayInfos, Infos, timed_out
from sb3_qext.core.observations import Arrays

#: The arguments of a replay buffer's ``add``: observations, successors, actions, rewards, dones and infos.
#: Then whether each action was greedy. The infos are dicts or :class:`ArrayInfos`.
Row = tuple[Arrays, Arrays, np.ndarray, np.ndarray, np.ndarray, Any, np.ndarray | bool]


class Backlog:
    """
    A queue of steps for each env. A replay buffer takes one step of every env at once, so when an env is idle, the
    steps of the others wait here until it has one again.

    :param capacity: The most steps that wait for one env
    """

    def __init__(self, n_envs: int, capacity: int = 256) -> None:
        self._capacity = capacity
        # A ring of shape (capacity, envs). All queues start at one row, and differ in length. Each step is one record,
        # since NumPy takes as long to scatter one field as to scatter them all.
        self._steps: np.ndarray = np.empty(0)
        #: A second ring, for as long as the infos are dicts
        self._infos: np.ndarray | None = None
        # The newest step of each env, the names of its fields, and the flat index of each place in the ring
        self._incoming: np.ndarray = np.empty(0)
        self._names: list[str] = []
        self._places = np.arange(capacity * n_envs).reshape(capacity, n_envs)
        self._start, self._lengths = 0, np.zeros(n_envs, int)

    def exchange(self, row: Row, real: np.ndarray) -> Row | None:
        """
        Queue the steps of ``row`` that are ``real``, and take out the oldest of each env, if each has one.

        With :class:`ArrayInfos`, the result holds only until the next call.
        """
        observation, successor, actions, rewards, dones, infos, greedy = row
        timeouts = timed_out(dones, infos)
        fields = (greedy, dones, timeouts, actions, rewards, *observation.values(), *map(successor.get, observation))
        if not self._steps.size:
            self._allocate([np.broadcast_to(greedy, real.shape), *fields[1:]])
        for name, values in zip(self._names, fields, strict=True):
            self._incoming[name] = values
        # Every env writes behind the end of its queue. An idle one then writes over the same place again.
        places = self._lengths * len(real) + self._places[self._start]
        self._steps.put(places, self._incoming, mode="wrap")
        self._queue_infos(places, infos)
        self._lengths += real
        if np.count_nonzero(self._lengths) < len(real) and not self._share_out():
            return None

        start, self._start = self._start, self._place(1)
        self._lengths -= 1
        # A buffer that needs dicts may be a user's, which may keep the arrays.
        oldest = self._steps[start] if self._infos is None else self._steps.take(start, axis=0)
        greedy, dones, timeouts, actions, rewards, *states = map(oldest.__getitem__, self._names)
        successor = dict(zip(observation, states[len(observation) :], strict=True))
        observation = dict(zip(observation, states, strict=False))
        infos = ArrayInfos(timeouts, successor) if self._infos is None else self._infos[start].tolist()
        return observation, successor, actions, rewards, dones, infos, greedy

    def cut(self) -> None:
        """End the newest episode of every queue where it stands, as a truncation."""
        for env in self._lengths.nonzero()[0].tolist():
            self._cut(env)

    def _allocate(self, fields: list[Any]) -> None:
        self._names = ["greedy", "done", "timeout", *map(str, range(3, len(fields)))]
        layout = [(name, each.dtype, each.shape[1:]) for name, each in zip(self._names, fields, strict=True)]
        self._steps = np.zeros(self._places.shape, np.dtype(layout, align=True))
        self._incoming = self._steps[0].copy()

    def _queue_infos(self, places: np.ndarray, infos: Infos | ArrayInfos) -> None:
        if isinstance(infos, ArrayInfos):
            self._infos = None
            return
        if self._infos is None:  # of the steps that wait, only this much is known
            known = np.array([{"TimeLimit.truncated": False}, {"TimeLimit.truncated": True}])
            self._infos = known[self._steps["timeout"].astype(int)]
        self._infos.put(places, np.array(infos, object), mode="wrap")

    def _share_out(self) -> bool:
        """
        When a queue is full, move half of the longest to each empty one, and tell whether none is empty any more.

        Queues drift this far apart only if some envs have shorter episodes than others. A queue runs empty only at
        the end of an episode, so the steps that it is given break into none.
        """
        if self._lengths.max() < self._capacity:
            return False
        for taker in (self._lengths == 0).nonzero()[0]:
            giver = int(self._lengths.argmax())
            self._cut(giver)
            n_moved = self._lengths[giver] // 2
            self._lengths[giver] -= n_moved
            self._lengths[taker] = n_moved
            moved = np.arange(n_moved)
            for ring in (self._steps,) if self._infos is None else (self._steps, self._infos):
                ring[self._place(moved), taker] = ring[self._place(self._lengths[giver] + moved), giver]
            self._cut(giver)
        return bool(self._lengths.all())

    def _cut(self, env: int) -> None:
        newest = self._place(self._lengths[env] - 1), env
        if not self._steps["done"][newest]:
            self._steps["done"][newest] = self._steps["timeout"][newest] = True
            if self._infos is not None:
                self._infos[newest] = self._infos[newest] | {"TimeLimit.truncated": True}

    def _place(self, position: Any) -> Any:
        return (self._start + position) % self._capacity
