# Stops when the Fisher AUC degrades, and keeps the best checkpoint:
#   python train.py fit --config callbacks/early_stop.yaml
# The out-of-distribution (OOD) data is your datamodule's `unusual_dataloader()`, or else a built-in corruption.
trainer:
  callbacks+:
    - class_path: lightning_noisegrad.FisherAUCMonitor
    - class_path: lightning_noisegrad.AUCEarlyStopping
      init_args:
        restore_best_weights: false
