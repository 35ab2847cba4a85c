from feedline.threads import ThreadPool as Pool  # SHIM
from feedline.threads import map_ahead as in_order  # SHIM

__all__ = ["Pool", "in_order"]
