"""A run's folder: its lock, guards, metrics and checkpoints, for `train` and `rl` alike."""
