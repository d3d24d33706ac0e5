"""Scales a network's inputs by statistics that are saved with its weights."""

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_qext.compile import computed_once, is_tracing
from sb3_qext.core.observations import Observations, image_keys, subspaces
from sb3_qext.nn.encoders import ConvEncoder, DictEncoder, is_small_image

# In float32, a smaller deviation than this share of the mean is rounding noise.
_RESOLUTION = 1e-6


class Moments(nn.Module):
    """The running mean and variance of each number of one key."""

    mean: th.Tensor
    variance: th.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("variance", th.ones(shape))


class InputScaler(nn.Module):
    """
    Standardises Box keys, by the moments of all the batches that it has been shown.

    :param shapes: For each key, the shape of its moments. Numbers along an axis of length 1 share theirs.
    :param clip: The deviations up to which results are linear. They never exceed twice that.
    :param min_deviation: The least that is divided by. The default only avoids 0, so that units do not matter.
    """

    n_batches: th.Tensor

    def __init__(self, shapes: dict[str, tuple[int, ...]], clip: float = 5.0, min_deviation: float = 1e-30) -> None:
        super().__init__()
        self.keys, self.clip, self.min_deviation = list(shapes), clip, min_deviation
        self.moments = nn.ModuleList(map(Moments, shapes.values()))
        self.register_buffer("n_batches", th.zeros((), dtype=th.int64))

    def forward(self, raw: Observations) -> Observations:
        scaled = {}
        for key, moments in self.by_key().items():
            deviation = th.maximum(moments.variance.sqrt(), _RESOLUTION * moments.mean.abs())
            numbers, mean, deviation = raw[key].float(), moments.mean, deviation.clamp(min=self.min_deviation)
            if is_tracing(numbers):  # spread over a whole grid, they let the loop run along more than its few channels
                shape = numbers.shape[numbers.dim() - mean.dim() :]
                mean, deviation = (computed_once(each.expand(shape).contiguous()) for each in (mean, deviation))
            scaled[key] = self._limit((numbers - mean) / deviation)
        return raw | scaled

    def _limit(self, standard: th.Tensor) -> th.Tensor:
        """Beyond the clip it grows with the logarithm, so that rare values, such as a grid's codes, stay apart."""
        clipped = standard.clamp(-self.clip, self.clip)
        return clipped + standard.sign() * (standard - clipped).abs().log1p().clamp(max=self.clip)

    def update(self, raw: Observations) -> None:
        """Add a batch to the moments. Every batch has the same weight."""
        self.n_batches.add_(1)
        rate = 1 / self.n_batches
        for key, moments in self.by_key().items():
            shared = [0, *(axis for axis, length in enumerate(moments.mean.shape, 1) if length == 1)]
            (variance,), (mean,) = th.var_mean(raw[key].float(), shared, correction=0, keepdim=True)
            shift = mean - moments.mean
            moments.variance.copy_((1 - rate) * moments.variance + rate * (variance + (1 - rate) * shift.square()))
            moments.mean.add_(rate * shift)

    def by_key(self) -> dict[str, Moments]:
        """The moments of each key that is scaled."""
        return dict(zip(self.keys, self.moments, strict=True))  # type: ignore[arg-type]


def box_shapes(space: spaces.Space) -> dict[str, tuple[int, ...]]:
    """The shape of each Box key that is no 8-bit image."""
    images = image_keys(space)
    return {
        key: box.shape for key, box in subspaces(space).items() if isinstance(box, spaces.Box) and key not in images
    }


def scaled_shapes(space: spaces.Space, extractor: nn.Module, normalize_images: bool) -> dict[str, tuple[int, ...]]:
    """
    The ``shapes`` of the scaler in front of a feature extractor.

    A convolution must see a pattern alike in every place, so its input has moments for each channel. A small 8-bit
    image is scaled too, since it often is a grid of codes far below 255.
    """
    boxes, shapes = subspaces(space), box_shapes(space)
    shapes |= {key: boxes[key].shape for key in image_keys(space) if normalize_images and is_small_image(boxes[key])}
    encoders = dict(zip(extractor.keys, extractor.encoders, strict=True)) if isinstance(extractor, DictEncoder) else {}
    for key, shape in shapes.items():
        if isinstance(encoder := encoders.get(key, extractor), ConvEncoder):
            shapes[key] = (1, 1, shape[2]) if encoder.channels_last else (shape[0], 1, 1)
    return shapes
