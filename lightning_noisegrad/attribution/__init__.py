"""Feature attribution: NoiseGrad, the explainers that it averages, and metrics of attribution quality."""
