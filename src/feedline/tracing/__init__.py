"""`plan` and `trace`, for every kind of run."""
