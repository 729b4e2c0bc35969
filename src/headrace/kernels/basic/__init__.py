"""Dense GEMMs, norms, activations, the loss, hyper-connections, random numbers and rounding."""
