"""Draws what a CLearning model has learned of a PointMaze: from a few starts, which goals lie in its future."""

import argparse

import gymnasium as gym
import gymnasium_robotics
import matplotlib.pyplot as plt
import numpy as np

from sb3_qext import CLearning

_POINTS_PER_CELL = 20


def main() -> None:
    """Draw the picture."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a saved CLearning model")
    parser.add_argument("--env", default="PointMaze_UMaze-v3")
    parser.add_argument("--plot", default="docs/images/reachability.png")
    arguments = parser.parse_args()

    gym.register_envs(gymnasium_robotics)
    model, maze = CLearning.load(arguments.model), gym.make(arguments.env).unwrapped.maze  # type: ignore[attr-defined]
    walls = np.array([[cell == 1 for cell in row] for row in maze.maze_map])
    blocked = walls.repeat(_POINTS_PER_CELL, axis=0).repeat(_POINTS_PER_CELL, axis=1)
    right, top = maze.x_map_center, maze.y_map_center
    grid = np.meshgrid(np.linspace(-right, right, blocked.shape[1]), np.linspace(top, -top, blocked.shape[0]))
    goals = np.stack(grid, axis=-1).reshape(-1, 2)

    free = np.argwhere(~walls)
    starts = [maze.cell_rowcol_to_xy(cell) for cell in free[[0, len(free) // 2, -1]]]
    figure, panels = plt.subplots(1, len(starts), figsize=(10, 3.2), layout="constrained")
    colours = plt.get_cmap("viridis").with_extremes(bad="0.25")
    maps = []
    for start in starts:
        at_rest = np.tile([*start, 0, 0], (len(goals), 1))
        observations = {"observation": at_rest, "achieved_goal": at_rest[:, :2], "desired_goal": goals}
        ratios = model.density_ratio(observations, model.predict(observations, deterministic=True)[0])
        maps.append(np.ma.array(np.log10(ratios).reshape(blocked.shape), mask=blocked))
    limits = {"vmin": np.ma.array(maps).min(), "vmax": np.ma.array(maps).max()}
    for panel, start, values in zip(panels, starts, maps, strict=True):
        image = panel.imshow(values, cmap=colours, extent=(-right, right, -top, top), **limits)
        panel.plot(*start, "r*", markersize=14)
        panel.set_axis_off()
    figure.colorbar(image, ax=panels, label="log10 of the density ratio")
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
