"""
A simplified, planar model of the bin grasping task of Quillen et al. 2018, https://arxiv.org/abs/1802.10264

Lengths are in units of the gripper's starting height. In the gripper's frame the fingers close along x.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MAX_STEPS = 15
# What an action of 1 does in one step
MAX_MOVE = 0.15
MAX_TURN = math.pi / 6
# The descent at dz = 0. It doubles at dz = -1 and stops at dz = 1, so a random policy reaches the table.
DESCENT = 0.17
# The gripper starts at most this far from the table's centre, along each axis
START_SPREAD = 0.4

OPENING = 0.4
FINGER_THICKNESS = 0.04
FINGER_WIDTH = 0.06

# The camera sits this far above the fingertips, and sees a square whose half side is VIEW_SLOPE times the distance
CAMERA_OFFSET = 0.7
VIEW_SLOPE = 0.6
OBJECT_HEIGHT = 0.1

TRAINING_SHAPES = ("bar", "ellipse", "L", "T")
HELD_OUT_SHAPES = ("cross", "dumbbell", "V", "Z")


class Pose(NamedTuple):
    """A position and a heading on the table."""

    x: float
    y: float
    angle: float

    def moved(self, dx: float, dy: float, turn: float) -> "Pose":
        """The pose after a motion given in this pose's own frame."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        return Pose(self.x + cos * dx - sin * dy, self.y + sin * dx + cos * dy, self.angle + turn)


class Part(NamedTuple):
    """A rectangle or an ellipse, whose length lies along its pose's x axis. An object is a union of parts."""

    pose: Pose
    length: float
    width: float
    elliptic: bool = False


def _draw_shape(shape: str, rng: np.random.Generator) -> list[Part]:
    """Draw the proportions of one object, centred on the origin. Each is longer than the gripper's opening."""
    size, thickness, proportion, mirror = rng.random(4).tolist()
    length, width = 0.52 + 0.16 * size, 0.08 + 0.06 * thickness
    arm, end = length * (0.4 + 0.15 * proportion), (length - width) / 2
    side = 1 if mirror < 0.5 else -1
    upright = math.pi / 2
    bar = Part(Pose(0, 0, 0), length, width)
    match shape:
        case "bar":
            return [bar]
        case "ellipse":
            return [Part(bar.pose, length, 1.5 * width, elliptic=True)]
        case "L":
            spine = Part(Pose(0, side * (width - arm) / 2, 0), length, width)
            return [spine, Part(Pose(end, 0, upright), arm, width)]
        case "T":
            return [bar, Part(Pose(end, 0, upright), arm, width)]
        case "cross":
            return [bar, Part(Pose(0.1 * length, 0, upright), arm, width)]
        case "dumbbell":
            weight = width + 0.07
            weights = [Part(Pose(sign * (length - weight) / 2, 0, 0), weight, weight, True) for sign in (-1, 1)]
            return [Part(bar.pose, length - weight, 0.6 * width), *weights]
        case "V":
            tilt, leg = 0.35 + 0.3 * proportion, 0.55 * length
            offset = (leg - width / 2) / 2 * math.cos(tilt)
            return [Part(Pose(sign * offset, 0, sign * tilt), leg, width) for sign in (-1, 1)]
        case "Z":
            return [
                Part(Pose(sign * 0.2 * length, sign * side * 0.4 * width, 0), 0.6 * length, width) for sign in (-1, 1)
            ]
    raise ValueError(f"Unknown shape {shape!r}: choose from {TRAINING_SHAPES + HELD_OUT_SHAPES}.")


def _bounding_radius(parts: Sequence[Part]) -> float:
    """The radius of a circle about the origin that contains all parts."""
    radius = 0.0
    for pose, length, width, elliptic in parts:
        if elliptic:
            radius = max(radius, math.hypot(pose.x, pose.y) + length / 2)
            continue
        for dx, dy in ((length, width), (length, -width), (-length, width), (-length, -width)):
            corner = pose.moved(dx / 2, dy / 2, 0)
            radius = max(radius, math.hypot(corner.x, corner.y))
    return radius


def _scatter(shapes: Sequence[str], n_objects: int, rng: np.random.Generator) -> list[list[Part]]:
    """Lay random objects in a cluster about the origin, each one's bounding circle clear of the others'."""
    objects: list[list[Part]] = []
    circles: list[tuple[float, float, float]] = []
    for shape_index in rng.integers(len(shapes), size=n_objects):
        parts = _draw_shape(shapes[int(shape_index)], rng)
        radius = _bounding_radius(parts)
        direction, heading = (2 * math.pi * rng.random(2)).tolist()
        # Spiral outwards to the first free place: unlike rejection sampling, this always ends
        distance = 0.3 * rng.random()
        while True:
            x, y = distance * math.cos(direction), distance * math.sin(direction)
            if all(math.hypot(x - cx, y - cy) >= radius + other for cx, cy, other in circles):
                break
            distance += 0.03
            direction += 2.4
        circles.append((x, y, radius))
        place = Pose(x, y, heading)
        objects.append([Part(place.moved(*part.pose), part.length, part.width, part.elliptic) for part in parts])
    return objects


def _grid(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Homogeneous points ``(3, len(ys) * len(xs))``, row by row."""
    x, y = np.meshgrid(xs, ys)
    return np.stack([x.ravel(), y.ravel(), np.ones(x.size)]).astype(np.float32)


def _pixel_grid(size: int) -> np.ndarray:
    """The centres of an image's pixels in [-1, 1], with x to the right and y up."""
    centres = (2 * np.arange(size) + 1) / size - 1
    return _grid(centres, -centres)


# The strip that the fingers sweep as they close, sampled far more finely than the thinnest part
_REACH = OPENING / 2 + FINGER_THICKNESS
_STRIP = _grid(np.linspace(-_REACH, _REACH, 97), np.linspace(-FINGER_WIDTH / 2, FINGER_WIDTH / 2, 7))
_UNDER_FINGERS = np.abs(_STRIP[0]) >= OPENING / 2 - 1e-6
_CENTRE_LINE = np.abs(_STRIP[1]) < 1e-6


class Scene:
    """
    Objects that lie still on a table.

    :param objects: The parts of each object, in the table's frame
    """

    def __init__(self, objects: Sequence[Sequence[Part]]) -> None:
        self.objects = objects
        parts = [part for parts in objects for part in parts]
        self._owners = np.array([index for index, parts in enumerate(objects) for _ in parts])
        x, y, angle, length, width, elliptic = np.array([(*part.pose, *part[1:]) for part in parts], np.float32).T
        cos, sin = np.cos(angle), np.sin(angle)
        to_parts = np.array([[cos, sin, -cos * x - sin * y], [-sin, cos, sin * x - cos * y]])  # (2, 3, parts)
        self._to_parts = to_parts.transpose(0, 2, 1).reshape(-1, 3)
        self._half_sizes = np.array([length, width])[..., None] / 2  # (2, parts, 1)
        self._ellipses = np.flatnonzero(elliptic)

    def distances(self, pose: Pose, points: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """
        How far points lie outside each part. The sign is exact; the size is good enough to smooth edges.

        :param pose: The frame that the points are given in
        :param points: Homogeneous coordinates, ``(3, points)``
        :param scale: The points' unit of length
        :return: ``(parts, points)``, negative inside
        """
        cos, sin = scale * math.cos(pose.angle), scale * math.sin(pose.angle)
        to_table = np.array([[cos, -sin, pose.x], [sin, cos, pose.y], [0, 0, 1]], np.float32)
        local = np.abs(self._to_parts @ to_table @ points).reshape(2, len(self._owners), -1)
        beyond = local - self._half_sizes
        distances = np.maximum(beyond[0], beyond[1])
        for index in self._ellipses:
            half_sizes = self._half_sizes[:, index]
            squares = np.square(local[:, index] / half_sizes)
            distances[index] = (np.sqrt(squares[0] + squares[1]) - 1) * half_sizes[1]
        return distances

    def can_grasp(self, pose: Pose) -> bool:
        """
        Whether a gripper that comes down at this pose and closes holds an object.

        Neither finger may land on anything, so the object's width along the closing axis must fit the opening.
        Exactly one object must lie between the fingers, and reach the line that joins their centres.
        """
        inside = self.distances(pose, _STRIP) <= 0
        if inside[:, _UNDER_FINGERS].any() or not inside[:, _CENTRE_LINE].any():
            return False
        owners = self._owners[inside.any(axis=1)]
        return bool((owners == owners[0]).all())


class GraspingEnv(gym.Env):
    """
    Steer a descending two-finger gripper onto one of several objects, seen through a camera on its wrist.

    The action is ``(dx, dy, dz, turn)`` in the gripper's frame, which is also the image's. The gripper closes when it
    reaches the table, and the reward is 1 if it then holds an object.

    :param held_out: Use the test shapes, none of which occurs in training
    :param n_objects: The number of objects in an episode
    :param image_size: The side of the camera image. SB3's ``NatureCNN`` needs at least 36.
    :param render_mode: ``"rgb_array"`` or ``None``
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    scene: Scene
    gripper: Pose
    height: float

    def __init__(
        self, held_out: bool = False, n_objects: int = 5, image_size: int = 32, render_mode: str | None = None
    ) -> None:
        for name, value in (("n_objects", n_objects), ("image_size", image_size)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name}={value!r} is not a positive integer.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode={render_mode!r} is not supported: pass 'rgb_array' or None.")
        self.shapes = HELD_OUT_SHAPES if held_out else TRAINING_SHAPES
        self.n_objects = n_objects
        self.image_size = image_size
        self.render_mode = render_mode
        self.observation_space = spaces.Dict(
            {
                "image": spaces.Box(0, 255, (2, image_size, image_size), np.uint8),
                "step": spaces.Box(0, 1, (1,), np.float32),
            }
        )
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)
        self._pixels = _pixel_grid(image_size)
        self._steps = 0
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self.scene = Scene(_scatter(self.shapes, self.n_objects, self.np_random))
        # Off-centre, so that going straight down is no better than moving at random
        x, y = self.np_random.uniform(-START_SPREAD, START_SPREAD, 2).tolist()
        self.gripper = Pose(x, y, 0.0)
        self.height = 1.0
        self._steps = 0
        self._running = True
        # Recorders such as Minari's need the same keys in every info, the reset's included
        return self._observe(), {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gym.error.ResetNeeded("No episode is running: call reset() before step().")
        action = np.asarray(action, dtype=float)
        if action.shape != (4,) or not np.isfinite(action).all():
            raise ValueError(f"The action must be four finite numbers (dx, dy, dz, turn), not {action!r}.")
        dx, dy, dz, turn = (min(max(value, -1.0), 1.0) for value in action.tolist())
        self.gripper = self.gripper.moved(MAX_MOVE * dx, MAX_MOVE * dy, MAX_TURN * turn)
        self.height = max(self.height - DESCENT * (1 - dz), 0.0)
        self._steps += 1

        at_table = self.height == 0
        success = at_table and self.scene.can_grasp(self.gripper)
        # The step number is observed, so running out of steps is a true end and not a truncation
        terminated = at_table or self._steps == MAX_STEPS
        self._running = not terminated
        return self._observe(), float(success), terminated, False, {"is_success": success}

    def render(self) -> np.ndarray | None:
        """The table from above, beside the camera's view. Both mark where the fingers would land."""
        if self.render_mode is None:
            return None
        overhead = self._paint(Pose(0, 0, 0), half_side=1.4)
        camera = self._paint(self.gripper, self._half_view())
        camera[:, :2] = 0
        return np.hstack([overhead, camera])

    def _half_view(self) -> float:
        return VIEW_SLOPE * (self.height + CAMERA_OFFSET)

    def _observe(self) -> dict[str, np.ndarray]:
        cover = _coverage(self.scene, self.gripper, self._pixels, self._half_view())
        image = np.empty((2, cover.size), np.uint8)
        image[0] = 255 * cover
        # Objects vary in size, so the zoom alone would not tell how far away the table is
        image[1] = (self.height + CAMERA_OFFSET - OBJECT_HEIGHT * cover) * (255 / (1 + CAMERA_OFFSET))
        return {
            "image": image.reshape(2, self.image_size, self.image_size),
            "step": np.array([self._steps / MAX_STEPS], np.float32),
        }

    def _paint(self, pose: Pose, half_side: float, size: int = 192) -> np.ndarray:
        offset = (OPENING + FINGER_THICKNESS) / 2
        fingers = [Part(self.gripper.moved(sign * offset, 0, 0), FINGER_THICKNESS, FINGER_WIDTH) for sign in (-1, 1)]
        pixels = _pixel_grid(size)
        picture = np.full((size * size, 3), (235.0, 230.0, 220.0))
        for scene, colour in ((self.scene, (60, 110, 170)), (Scene([fingers]), (210, 50, 40))):
            picture += _coverage(scene, pose, pixels, half_side)[:, None] * (np.array(colour) - picture)
        return picture.reshape(size, size, 3).astype(np.uint8)


def _coverage(scene: Scene, pose: Pose, pixels: np.ndarray, half_side: float) -> np.ndarray:
    """The share of each pixel that objects cover. Soft edges let a small image show motions of less than a pixel."""
    pixel_size = 2 * half_side / math.sqrt(pixels.shape[1])
    return (0.5 - scene.distances(pose, pixels, half_side).min(axis=0) / pixel_size).clip(0, 1)
