import importlib.util

import pytest
from stable_baselines3.common.monitor import load_results

from sb3_qext.vec_env.vector import GymVecEnv

NEEDS_ENVPOOL = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="needs envpool")
CARTPOLE = "--algo double_dqn --env CartPole-v1"


@pytest.mark.parametrize(
    ("kind", "stepper"), [("gymnasium", "CartPoleVectorEnv"), pytest.param("envpool", "EnvPool", marks=NEEDS_ENVPOOL)]
)
def test_a_run_trains_logs_resumes_and_plays_on_the_chosen_vector_env(zoo, monkeypatch, kind, stepper):
    stepped, step = set(), GymVecEnv._step
    monkeypatch.setattr(GymVecEnv, "_step", lambda env: stepped.add(env.vector) or step(env))
    config = zoo.small_config(vector_env=kind, n_envs=2, n_timesteps=200, normalize=True, frame_stack=2)
    assert "episode_reward=" in zoo(f"train {CARTPOLE} {config} --eval-freq 200 --eval-episodes 1 --save-replay-buffer")
    run = zoo.folder("double_dqn", "CartPole-v1")
    episodes = load_results(str(run))
    assert len(episodes) > 2
    assert episodes.r.tolist() == episodes.l.tolist()

    zoo(f"train {CARTPOLE} -i {run}/CartPole-v1.zip -n 8 --eval-freq -1")
    assert zoo.model("double_dqn", "CartPole-v1", 2).num_timesteps == 208
    assert "Mean reward" in zoo(f"enjoy {CARTPOLE} -f logs --no-render -n 100")
    zoo(f"record_video {CARTPOLE} -f logs --no-render -n 2")
    assert [stepper in type(env).__name__ for env in stepped] == [True] * 5


def test_enjoy_opens_its_window_with_a_single_env(zoo, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    drawn = []
    monkeypatch.setattr("gymnasium.envs.classic_control.CartPoleEnv.render", lambda env: drawn.append(env.render_mode))
    zoo(f"train {CARTPOLE} {zoo.small_config(vector_env='gymnasium')} --eval-freq -1")
    zoo(f"enjoy {CARTPOLE} -f logs -n 2")
    assert set(drawn) == {"human"}


def test_gymnasiums_vector_env_of_single_envs_keeps_their_masks(zoo):
    masked = "--algo rainbow --env ZooMaskedCorridor-v0"
    config = zoo.small_config(vector_env="gymnasium", n_envs=2)
    assert "episode_reward=5.00" in zoo(f"train {masked} {config} --eval-freq 10")
    assert "Mean reward: 5.00" in zoo(f"enjoy {masked} -f logs --no-render -n 10 --stochastic")


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"vector_env": "pool"}, "vector_env must be one of 'gymnasium', 'envpool'"),
        ("CartPole-v1", {"vector_env": "gymnasium", "env_wrapper": "gymnasium.Wrapper"}, "are for single envs"),
        pytest.param("ZooCorridor-v0", {"vector_env": "envpool"}, "EnvPool has no", marks=NEEDS_ENVPOOL),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(zoo, env, settings, message):
    with pytest.raises(ValueError, match=message):
        zoo(f"train --algo c51 --env {env} {zoo.small_config(**settings)}")
