"""Films the first episodes that a saved CLearning model plays on a Fetch task, whether or not they succeed."""

import argparse

import gymnasium as gym
from PIL import Image

from sb3_qext import CLearning

_CAMERA = {"distance": 1.3, "azimuth": 150, "elevation": -20, "lookat": [1.3, 0.75, 0.55]}


def main() -> None:
    """Write a GIF. With no screen, set MUJOCO_GL=osmesa."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--env", default="FetchPickAndPlace-v4")
    parser.add_argument("--episodes", type=int, default=5)
    parser.add_argument("--gif", default="docs/images/pick-and-place.gif")
    arguments = parser.parse_args()

    # The model comes first, since Triton crashes if it is imported after OSMesa.
    model, frames = CLearning.load(arguments.model), []
    picture = {"render_mode": "rgb_array", "width": 320, "height": 240, "default_camera_config": _CAMERA}
    env = gym.make(f"gymnasium_robotics:{arguments.env}", **picture)
    for seed in range(arguments.episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, _, _, is_over, _ = env.step(model.predict(observation, deterministic=True)[0])
            frames.append(Image.fromarray(env.render()))
    env.close()
    first, *others = (frame.quantize(64) for frame in frames[::2])
    first.save(arguments.gif, save_all=True, append_images=others, duration=80, loop=0, optimize=True)


if __name__ == "__main__":
    main()
