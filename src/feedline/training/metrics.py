from feedline.runs.metrics import read_metrics as read_metrics  # SHIM
