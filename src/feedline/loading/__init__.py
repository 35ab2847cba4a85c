"""`Loader`: the samples of a recipe, made into batches by an objective and read ahead."""
