"""Real processes and real signals. Each child is forked from the test's process, so that it starts at once."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings

import pytest
import torch as th
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_qext import DoubleDQN, Rainbow
from tests.contract.tasks import AGENTS, EachStep, build, episodes, every_agent, task, weights

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forking a process with torch is safe only on Linux"),
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
]
PATIENCE = 60


@contextlib.contextmanager
def child(function):
    """Run ``function(ready)`` in a new process, and enter once it has called ``ready()``."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main():
        # A shell starts background jobs with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        function(lambda: sender.send(None))

    process = context.Process(target=main)
    process.start()
    try:
        assert receiver.poll(PATIENCE)
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process, number):
    os.kill(process.pid, number)
    process.join(PATIENCE)
    return process.exitcode


def at_step(step, function):
    return EachStep(lambda model: function() if model.num_timesteps == step else None)


@every_agent
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_training_between_steps_so_that_the_program_can_save(agent, number, tmp_path):
    def program(ready):
        model, callback = build(agent, buffer_size=100_000), at_step(14, ready)
        stops = pytest.warns(match="SIGTERM") if number == signal.SIGTERM else pytest.raises(KeyboardInterrupt)
        with stops:
            model.learn(10**9, callback)
        assert callback.ended == (number == signal.SIGTERM)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")

    build(agent)  # torch imports much on first use, which each child would repeat
    with child(program) as process:
        assert exit_code(process, number) == 0
    model = agent.load(tmp_path / "model", task(agent), device="cpu")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == model.num_timesteps >= 14
    before = weights(model)
    assert not th.equal(weights(model.learn(4, reset_num_timesteps=False)), before)


def test_sigterm_stops_offline_learning_and_further_training_ends_the_process(tmp_path):
    def program(ready):
        model = build(Rainbow)
        model.load_dataset(episodes(task(Rainbow), 2))
        with pytest.warns(match="SIGTERM"):
            model.learn_offline(10**9, at_step(2, ready)).save(tmp_path / "model")
        model.learn(10**9)

    with child(program) as process:
        assert exit_code(process, signal.SIGTERM) == 128 + signal.SIGTERM
    model = Rainbow.load(tmp_path / "model")
    assert model.num_timesteps == 0
    assert model._n_updates >= 2


def test_sigterm_that_also_ends_the_envs_processes_still_lets_the_program_save(tmp_path):
    def program(ready):
        env = SubprocVecEnv([lambda: task(Rainbow)] * 2, start_method="fork")

        def end_all():
            os.kill(os.getpid(), signal.SIGTERM)
            for worker in env.processes:
                worker.terminate()
                worker.join()

        def step_async(actions, send=env.step_async):
            if model.num_timesteps == 20:
                end_all()
            send(actions)

        model = build(Rainbow, env)
        env.step_async = step_async
        ready()
        with pytest.warns(match="SIGTERM"):
            model.learn(10**9).save(tmp_path / "model")

    with child(program) as process:
        process.join(PATIENCE)
        assert process.exitcode == 0
    assert Rainbow.load(tmp_path / "model").num_timesteps == 20


def test_a_second_ctrl_c_interrupts_a_step_that_hangs():
    def program(ready):
        def hang():
            os.kill(os.getpid(), signal.SIGINT)
            ready()
            while True:
                time.sleep(0.01)

        with pytest.raises(KeyboardInterrupt):
            build(DoubleDQN).learn(10, at_step(2, hang))

    with child(program) as process:
        assert exit_code(process, signal.SIGINT) == 0


def test_a_programs_own_handler_is_left_alone():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
    try:
        model = build(DoubleDQN).learn(8, at_step(2, lambda: signal.raise_signal(signal.SIGTERM)))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (received, model.num_timesteps) == ([signal.SIGTERM], 8)


def test_training_works_outside_the_main_thread():
    model = build(DoubleDQN)
    thread = threading.Thread(target=model.learn, args=(12,))
    thread.start()
    thread.join()
    assert model._n_updates == 1


def test_sigkill_at_random_moments_of_saving_leaves_a_whole_model_and_buffer(tmp_path):
    moments = random.Random(0)
    models = {agent: build(agent, "image").learn(8) for agent in AGENTS}
    for model in itertools.islice(itertools.cycle(models.values()), 20):

        def save(model=model):
            model.save(tmp_path / "model")
            model.save_replay_buffer(tmp_path / "buffer")

        def program(ready):
            ready()
            while True:
                save()

        start = time.perf_counter()
        save()
        duration = time.perf_counter() - start
        assert sorted(file.name for file in tmp_path.iterdir()) == ["buffer.pkl", "model.zip"]  # no litter of the dead
        with child(program) as process:
            time.sleep(moments.uniform(0, 3 * duration))
            assert exit_code(process, signal.SIGKILL) == -signal.SIGKILL

        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            loaded = type(model).load(tmp_path / "model", device="cpu")
            loaded.load_replay_buffer(tmp_path / "buffer")
        assert th.equal(weights(loaded), weights(model))
        assert loaded.replay_buffer.size() == 8
