import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sb3_qext.sweep.process import cause_of_failure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="runs are forked only on Linux")

ENV_MODULE = """
import atexit, json, os, signal, time
import gymnasium as gym, torch as th
from gymnasium.envs.classic_control import CartPoleEnv
from sb3_qext.core.signals import StopSignals

print("Imported in", os.getpid())
atexit.register(lambda pid=os.getpid(): open(f"cleaned_{pid}", "w").close())

class BySeed(CartPoleEnv):
    n_steps = 0

    def step(self, action):
        self.n_steps += 1
        seed = self.np_random_seed
        if self.n_steps == 15:
            seen = [os.getpid(), os.getppid(), th.get_num_threads(), os.environ["OMP_NUM_THREADS"]]
            open(f"seen_{seed}.json", "w").write(json.dumps(seen))
            if seed == 0:
                raise RuntimeError("The simulator has crashed")
            if seed == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if seed == 3:
                os.killpg(0, signal.SIGTERM)  # as a batch scheduler does
                while not StopSignals.terminated:
                    time.sleep(0.01)
        return super().step(action)

gym.register("BySeed-v0", BySeed, max_episode_steps=10)
"""


def test_one_server_forks_runs_that_fail_die_finish_and_are_stopped_each_by_itself(zoo):
    Path("by_seed.py").write_text(ENV_MODULE)
    options = "--algos double_dqn --envs BySeed-v0 --seeds 0 1 2 3 -j 1 --final-episodes 1 --gym-packages by_seed"
    done = subprocess.run(
        [sys.executable, "-m", "sb3_qext", "sweep", *f"{options} {zoo.small_config(train_freq=1)}".split()],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"},
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 130, done.stderr
    assert "seed 0: RuntimeError: The simulator has crashed" in done.stderr
    assert "seed 1: Killed by signal 9" in done.stderr
    (stopped,) = Path("logs/unfinished").glob("*seed3*/try_1")
    assert (stopped / "rl_model_15_steps.zip").is_file() and (stopped / "replay_buffer.pkl").is_file()

    seen = [json.loads(Path(f"seen_{seed}.json").read_text()) for seed in range(4)]
    runs, servers, threads, limits = map(set, zip(*seen, strict=True))
    assert (len(runs), len(servers), threads, limits) == (4, 1, {1}, {"1"})
    assert not any(map(psutil.pid_exists, runs | servers))

    whole = zoo.folder("double_dqn", "BySeed-v0")
    output = (whole / "output.log").read_text()
    assert output.startswith(f"Imported in {seen[2][0]}\n") and Path(f"cleaned_{seen[2][0]}").exists()
    assert {"by_seed", "torch", "sb3_qext.zoo.manager"} <= json.loads((whole / "run.json").read_text())["code"].keys()


def test_what_is_printed_at_exit_does_not_hide_the_cause_of_a_failure():
    traceback = "Traceback (most recent call last):\n  File 'env.py', line 1\n    step()\n"
    output = f"{traceback}KeyError: 1\n\nDuring handling\n\n{traceback}OSError: no simulator\n"
    assert (
        cause_of_failure(f"{output}Exception ignored in x\n{traceback}TypeError\nleaked 3") == "OSError: no simulator"
    )
    assert cause_of_failure("usage: train\nerror: no such env\n") == "error: no such env"
