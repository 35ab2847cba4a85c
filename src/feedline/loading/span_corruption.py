from feedline.loading.objectives.span_corruption import sentinel as sentinel  # SHIM
