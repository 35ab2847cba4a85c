"""GRPO through TRL: the trainer that takes a `Mixer`, rows, rewards, and `feedline rl`."""
