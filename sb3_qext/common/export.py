"""A policy, with all that stands between it and the env, as one ONNX file."""

import copy
import importlib.util
import os
import warnings

import numpy as np
import torch as th
from torch import nn

from sb3_qext.common.files import atomic_writer
from sb3_qext.common.normalization import Normalizer, Statistics
from sb3_qext.common.observations import ACTION_MASK, WHOLE, subspaces
from sb3_qext.common.policy import Policy

_INPUT_NAMES = {WHOLE: "observation", ACTION_MASK: "action_masks"}


class _RawPolicy(nn.Module):
    def __init__(self, policy: Policy, keys: list[str], normalizer: Normalizer, transposed: list[str]) -> None:
        super().__init__()
        self.policy, self.keys, self.normalizer, self.transposed = policy, keys, normalizer, transposed

    def forward(self, inputs: list[th.Tensor]) -> th.Tensor:
        raw = dict(zip(self.keys, inputs, strict=True))
        raw |= {key: raw[key].permute(0, 3, 1, 2) for key in self.transposed}
        return self.policy.actions.to_env(self.policy.act(self.normalizer.observations(raw), None))


def export_onnx(
    policy: Policy, path: str | os.PathLike[str], statistics: Statistics | None, transposed: list[str], masked: bool
) -> None:
    """
    :param statistics: Those of the ``VecNormalize`` that the policy was trained under
    :param transposed: The keys whose images the env makes channel-last
    :param masked: Whether the file also takes action masks
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs the extra 'export': pip install '.[export]' in the checkout.")
    examples = {}
    for key, space in subspaces(policy.observation_space).items():
        example = np.full((2, *space.shape), getattr(space, "start", 0), space.dtype)
        examples[key] = th.from_numpy(example.transpose(0, 2, 3, 1).copy() if key in transposed else example)
    if masked:
        examples[ACTION_MASK] = th.ones(2, policy.actions.n, dtype=th.bool)

    cpu = th.device("cpu")
    module = _RawPolicy(copy.deepcopy(policy).to(cpu), list(examples), Normalizer(statistics, cpu), transposed).eval()
    batch = th.export.Dim("batch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's own internals
        program = th.onnx.export(
            module,
            (list(examples.values()),),
            input_names=[_INPUT_NAMES.get(key, key) for key in examples],
            output_names=["action"],
            dynamic_shapes=([{0: batch}] * len(examples),),
            verbose=False,
        )
    assert program is not None
    with atomic_writer(path, ".onnx") as file:
        file.write(program.model_proto.SerializeToString())
