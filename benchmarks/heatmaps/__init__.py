"""The accuracy of the calibrated noise level, and the quality of the heatmaps."""
