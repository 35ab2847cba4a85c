from feedline.loading.opening import NoSamplesError as NoSamplesError  # SHIM
