"""Reading the samples of a step: when it is asked for, or ahead of time."""
