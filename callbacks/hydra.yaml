# An entry for a Hydra `callbacks` group: hydra.utils.instantiate(cfg.callbacks.noisegrad)
noisegrad:
  _target_: lightning_noisegrad.NoiseGradMonitor
  unusual:  # each out-of-distribution set is a corruption's name, or a Dataset's `_target_`
    noise: gaussian_noise
    inverted: invert_channel
  early_stopping: false  # enable this once the sets represent the inputs that you need to detect
