# Logs how well out-of-distribution (OOD) inputs are detected, and changes nothing else:
#   python train.py fit --config callbacks/monitor.yaml
# The OOD data is your datamodule's `unusual_dataloader()`, or else a built-in corruption.
trainer:
  callbacks+:
    - class_path: lightning_noisegrad.FisherAUCMonitor
      init_args:
        max_samples: 500
