from feedline.ranks.signals import on_sigterm as on_sigterm  # SHIM
