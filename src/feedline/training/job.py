from feedline.training.planning import model_inputs as model_inputs  # SHIM
