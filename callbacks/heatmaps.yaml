# Calibrates the weight noise and draws NoiseGrad heatmaps:
#   python train.py fit --config callbacks/heatmaps.yaml
trainer:
  callbacks+:
    - class_path: lightning_noisegrad.SigmaCalibrator
      init_args:
        drop: 0.05
    - class_path: lightning_noisegrad.NoiseGradHeatmaps
      init_args:
        explainer: saliency
