"""Starts runs on this machine. Each has its own process, so that no crash or global state reaches another."""

import json
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch as th

from sb3_qext.sweep.plan import Job

JOB_FILE = "job.json"
OUTPUT_FILE = "output.log"
#: Beside the folder of a run, and held for as long as its process lives
RUN_LOCK = ".run.lock"

_FORK_IS_SAFE = sys.platform == "linux"
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


class RunProcess:
    """
    One run, started at once.

    :param variables: Added to the process's environment
    """

    def __init__(self, job: Job, folder: Path, variables: Mapping[str, str]) -> None:
        self._output, self._variables = folder / OUTPUT_FILE, variables
        (folder / JOB_FILE).write_text(json.dumps(job))
        # register() looks for the algorithm and the env on the command line.
        self._start([f"--algo={job.algo}", f"--env={job.env}", str(folder.absolute()), str(time.time())])

    def ending(self) -> str | None:
        """How the process has ended, or ``None`` while it runs. Only the record shows whether the run is whole."""
        if (status := self._status()) is None:
            return None
        if status <= 0:
            return f"Killed by signal {-status}" if status else "Exited before its end"
        if status == 143:
            return "Stopped by SIGTERM"
        return cause_of_failure(self._output.read_text(errors="replace")) or f"Exited with status {status}"

    def stop(self) -> None:
        """Ask the run to save and end."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _start(self, arguments: list[str]) -> None:
        self._process = self._launch("sb3_qext.sweep.run", arguments)

    def _status(self) -> int | None:
        if (status := self._process.poll()) is not None:
            self.stop()
        return status

    def _launch(self, module: str, arguments: list[str], stdout: int | None = None) -> subprocess.Popen[bytes]:
        with self._output.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", module, *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=stdout or output,
                stderr=output,
                env={**os.environ, **dict.fromkeys(_THREAD_LIMITS, "1"), **self._variables},
            )


class ForkedRun(RunProcess):
    """
    A run that a fork server starts, which spares it the imports.

    :param idle: The servers that have no run. It takes one or starts one, and puts it here when it has ended.
    """

    def __init__(self, job: Job, folder: Path, idle: list[Any]) -> None:
        self._idle = idle
        super().__init__(job, folder, {})

    def _start(self, arguments: list[str]) -> None:
        if self._idle and (server := self._idle.pop()).poll() is None:
            server.stdin.write(f"{json.dumps(arguments)}\n".encode())
            self._process = server
        else:
            self._process = self._launch("sb3_qext.sweep.fork_server", arguments, subprocess.PIPE)

    def _status(self) -> int | None:
        answers = self._process.stdout
        if answers and select.select([answers], [], [], 0)[0] and (line := answers.readline()):
            self._idle.append(self._process)
            return int(line)
        return super()._status()


class ThisMachine:
    """Starts runs, each on the GPU that has the fewest. Runs are forked only without one, as CUDA survives no fork."""

    def __init__(self) -> None:
        visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), th.cuda.device_count()
        names = visible.split(",")[:count] if visible else map(str, range(count))
        self._runs_by_gpu: dict[str, list[RunProcess]] = {name.strip(): [] for name in names}
        self._idle_servers: list[Any] = []

    def close(self) -> None:
        for server in self._idle_servers:
            with server:  # closes its pipes, and waits for it
                server.kill()

    def start(self, job: Job, folder: Path) -> RunProcess:
        if _FORK_IS_SAFE and not self._runs_by_gpu:
            return ForkedRun(job, folder, self._idle_servers)
        if not self._runs_by_gpu or job.options.get("device", "auto") not in ("auto", "cuda"):
            return RunProcess(job, folder, {})
        for runs in self._runs_by_gpu.values():
            runs[:] = [run for run in runs if run.ending() is None]
        gpu, runs = min(self._runs_by_gpu.items(), key=lambda item: len(item[1]))
        runs.append(RunProcess(job, folder, {"CUDA_VISIBLE_DEVICES": gpu}))
        return runs[-1]


def cause_of_failure(output: str) -> str:
    """The error of the last traceback, since libraries may print more as the process ends, or else the last line."""
    errors = re.findall(r"^(Exception ignored.*\n)?Traceback \(most recent call last\):\n(?: .*\n)+(.+)", output, re.M)
    raised = [error for ignored, error in errors if not ignored]
    return raised[-1] if raised else output.strip().rpartition("\n")[2]
