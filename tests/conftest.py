import os

import pytest
import torch as th
from hypothesis import settings

from sb3_qext.compile import cache

# The networks are tiny, and test workers would otherwise fight over the cores
th.set_num_threads(1)

# The same examples in every run, and no failure because the machine was busy
settings.register_profile("repeatable", derandomize=True, deadline=None)
settings.load_profile("repeatable")


def pytest_configure(config):
    """Only the tests marked ``gpu`` are written for one, and ``device="auto"`` would take it in the others too."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def traced_only(monkeypatch):
    """Runs the traced and rewritten graph as it is, which skips seconds of C++ compilation."""
    monkeypatch.setattr(cache, "code_for", lambda graph, inputs: lambda tensors: graph(*tensors))
