"""From samples to the arrays that a model takes."""
