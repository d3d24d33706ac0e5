"""The store against a plain list of episodes."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sb3_qext import StepBuffer
from sb3_qext.replay.store.columns import Column
from sb3_qext.replay.store.pools import CompressedFramePool
from tests.replay.steps import add_episode, draw, mirror_on_the_host, new_buffer, reloaded

N_STEPS = 3


class StoreMachine(RuleBasedStateMachine):
    @initialize(
        n_rows=st.sampled_from([1, 2, 5, 17]),
        n_envs=st.integers(1, 3),
        depth=st.integers(1, 4),
        axis=st.sampled_from([0, -1]),
        side=st.sampled_from([2, 12]),  # kept whole, or as shared frames
        compressed=st.booleans(),
        told=st.sampled_from([None, None, None, (1, 0), (2, 0), (2, -1), (3, -1)]),
        zero_padded=st.booleans(),
    )
    def start(self, n_rows, n_envs, depth, axis, side, compressed, told, zero_padded):
        self.rng = np.random.default_rng(0)
        self.n_rows, self.depth, self.axis, self.zero_padded = n_rows, depth, axis, zero_padded
        self.frame_shape = (2, side, side) if axis == 0 else (side, side, 2)
        self.stacks = [self.first_stack() for _ in range(n_envs)]
        shape = self.observe(self.stacks)["image"].shape[1:]
        space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), last=spaces.Discrete(256))
        self.buffer = new_buffer(n_rows * n_envs, n_envs, space, optimize_memory_usage=compressed)
        self.buffer.describe({"image": told or (depth, axis)}, mask_size=0)
        self.episodes = [[[]] for _ in range(n_envs)]
        self.n_added = self.first_time = 0

    def first_stack(self):
        frame = self.rng.integers(256, size=self.frame_shape, dtype=np.uint8)
        return [frame * (not self.zero_padded)] * (self.depth - 1) + [frame]

    def observe(self, stacks):
        images = np.array([np.concatenate(stack, self.axis) for stack in stacks])
        return {"image": images, "last": images[:, -1, -1, -1]}

    @rule(
        rows=st.lists(
            st.lists(st.sampled_from(["on"] * 5 + ["same", "life", "terminated", "truncated"]), min_size=3, max_size=3),
            min_size=1,
            max_size=8,
        )
    )
    def add(self, rows):
        for row in rows:
            events = row[: len(self.stacks)]
            observation = self.observe(self.stacks)
            self.stacks = [
                [*stack[1:], stack[-1] if event == "same" else self.first_stack()[-1]]
                for stack, event in zip(self.stacks, events, strict=True)
            ]
            successor = self.observe(self.stacks)
            actions, rewards = self.rng.integers(2, size=len(events)), self.rng.integers(99, size=len(events))
            dones = np.array([event not in ("on", "same") for event in events])
            infos = [{"TimeLimit.truncated": event == "truncated"} for event in events]
            self.buffer.add(observation, successor, actions, rewards, dones, infos)
            for env, event in enumerate(events):
                step = {key: (observation[key][env], successor[key][env]) for key in observation}
                step |= {"time": self.n_added, "action": actions[env], "reward": rewards[env]}
                self.episodes[env][-1].append(step | {"terminated": event in ("life", "terminated")})
                if dones[env]:
                    self.episodes[env].append([])
                if event in ("terminated", "truncated"):  # after a lost life, the stack goes on
                    self.stacks[env] = self.first_stack()
            self.n_added += 1

    @rule(env=st.integers(0, 2))
    def reset_without_notice(self, env):
        env %= len(self.stacks)
        self.stacks[env] = self.first_stack()
        self.episodes[env].append([])

    @rule(how=st.sampled_from(["cut", "pickle", "deepcopy"]))
    def interrupt(self, how):
        if how == "cut":
            self.buffer.cut()
            for episodes in self.episodes:
                episodes.append([])
        else:
            self.buffer = reloaded(self.buffer) if how == "pickle" else copy.deepcopy(self.buffer)

    @precondition(lambda self: self.buffer.size() > 1)
    @rule()
    def run_out_of_memory(self):
        self.n_rows = self.buffer.size() - 1
        self.buffer._keep_newest(self.n_rows)
        self.first_time = self.n_added - self.n_rows

    @invariant()
    def every_window_is_a_slice_of_its_episode(self):
        assert self.buffer.size() == min(self.n_added, self.n_rows)
        if not self.n_added:
            return
        ends, whole = (
            draw(self.buffer, n_steps=N_STEPS, sequences=sequences).map(th.Tensor.numpy) for sequences in (False, True)
        )
        for env, episodes in enumerate(self.episodes):
            for episode in episodes:
                kept = [step for step in episode if step["time"] >= self.n_added - self.n_rows]
                for t, first in enumerate(kept):
                    row, window = (first["time"] - self.first_time) % self.n_rows, kept[t : t + N_STEPS]
                    slot = row * len(self.episodes) + env
                    assert ends.returns[slot] == sum(step["reward"] * 0.5**i for i, step in enumerate(window))
                    assert ends.discounts[slot] == 0.5 ** len(window) * (not window[-1]["terminated"])
                    assert whole.preceding[slot] == min(t, N_STEPS - 1)
                    assert whole.actions[slot, : len(window), 0].tolist() == [step["action"] for step in window]
                    for key in ("image", "last"):
                        assert np.array_equal(ends.observations[key][slot], first[key][0])
                        assert np.array_equal(ends.next_observations[key][slot], window[-1][key][1])
                        assert np.array_equal(whole.observations[key][slot, len(window) - 1], window[-1][key][0])

    @invariant()
    def every_frame_is_either_used_or_free(self):
        if self.n_added and hasattr(frames := self.buffer.store.observations["image"], "pool"):
            used = set(np.unique([column.array[: len(self.buffer.store)] for column in frames.columns]).tolist()) - {0}
            assert sorted([*used, *frames.pool.free]) == list(range(1, len(frames.pool)))


def spy(cls, name):
    return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_store_holds_what_a_list_of_episodes_holds(mirrored, monkeypatch):
    monkeypatch.setattr(CompressedFramePool, "TRAINING_FRAMES", 12)
    monkeypatch.setattr(CompressedFramePool, "DICTIONARY_BYTES", 2_000)
    if mirrored:
        mirror_on_the_host(monkeypatch)
    options = settings(
        max_examples=70, stateful_step_count=15, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    with (
        spy(Column, "upload") as upload,
        spy(CompressedFramePool, "_train") as train,
    ):
        run_state_machine_as_test(seed(0)(StoreMachine), settings=options)
    assert upload.called == mirrored
    assert train.called


def test_drawing_on_another_device_reads_nothing_on_the_host():
    buffer = new_buffer(40, 2)
    add_episode(buffer, [1] * 5)
    buffer.prioritize(0.5)
    buffer.place(th.device("meta"))
    add_episode(buffer, [1] * 30)
    batch = draw(buffer, n_steps=3, beta=0.5, sequences=True)
    buffer.priorities.write(batch.slots, batch.returns)
    devices = set()
    batch.map(lambda tensor: devices.add(tensor.device.type))
    assert devices == {"meta"}


def test_an_observation_of_the_wrong_size_is_refused_and_changes_nothing():
    buffer = new_buffer(2)
    add_episode(buffer, [1, 2])
    with pytest.raises(ValueError, match=r"shape \(1, 1\) are needed, but got \(1, 3\)"):
        buffer.add(np.ones((1, 3)), np.ones((1, 3)), np.ones(1), np.zeros(1), np.zeros(1), [{}])
    assert draw(buffer, n_steps=2).returns.tolist() == [2, 2]


def test_an_empty_buffer_says_how_to_fill_it():
    with pytest.raises(ValueError, match=r"empty.*load_dataset"):
        reloaded(new_buffer()).sample(1)


@pytest.mark.parametrize("n_ended", [3, 30])
def test_an_unannounced_reset_ends_its_episode_however_many_others_end(n_ended):
    n_envs, jumper = 40, 35
    buffer = StepBuffer(4 * n_envs, spaces.Box(-9, 9, (2,)), spaces.Discrete(2), "cpu", n_envs)
    dones, zeros, infos = np.arange(n_envs) < n_ended, np.zeros(n_envs), [{}] * n_envs
    states = np.ones((n_envs, 2), np.float32)
    buffer.add(0 * states, states, zeros, zeros, dones, infos)
    states[:n_ended] = states[jumper] = 5
    buffer.add(states, states + 1, zeros, zeros, zeros, infos)
    buffer.sync()
    assert buffer.store.remaining(th.arange(n_envs)).tolist() == [
        2 - (dones[env] or env == jumper) for env in range(40)
    ]
