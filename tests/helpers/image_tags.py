"""The tags of the images that a `NoiseGradMonitor` logs by default."""

IMAGE_TAGS = {
    "detection/overview",
    "detection/roc",
    "noisegrad/heatmaps",
    "noisegrad/most_missed",
    *(f"inputs/{set_name}_{number}" for set_name in ("usual", "unusual") for number in range(1, 5)),
}
