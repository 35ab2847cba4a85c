"""From samples to the arrays that a model takes."""

from feedline.loading.objectives.causal import Causal as Causal  # SHIM
