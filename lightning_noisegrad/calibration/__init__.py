"""Calibrating NoiseGrad's noise levels to a given relative drop in accuracy."""
