"""SB3's DQN with the encoder, batch and update ratio of ``rainbow.yml``. The Zoo's YAML cannot name our encoder."""

from sb3_qext import SmallEncoder

hyperparams = {
    "default": {
        "n_timesteps": 500_000,
        "policy": "CnnPolicy",
        "buffer_size": 100_000,
        "learning_rate": 2.5e-4,
        "learning_starts": 5_000,
        "batch_size": 32,
        "train_freq": 4,
        "target_update_interval": 1_000,
        "exploration_fraction": 0.2,
        "exploration_final_eps": 0.01,
        "policy_kwargs": {
            "features_extractor_class": SmallEncoder,
            "net_arch": [128],
            "optimizer_kwargs": {"eps": 3.125e-4},
        },
    }
}
