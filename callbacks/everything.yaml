# Logs out-of-distribution detection, calibrates the weight noise and draws heatmaps.
# It stops early if your datamodule has an `unusual_dataloader()`:
#   python train.py fit --config callbacks/everything.yaml
trainer:
  callbacks+:
    - class_path: lightning_noisegrad.NoiseGradMonitor
      init_args:
        unusual: null  # or an image directory, a corruption's name, a Dataset's class_path, or a mapping of these
