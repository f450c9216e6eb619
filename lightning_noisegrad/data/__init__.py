"""Model inputs, samples, and the loading and synthesis of OOD sets. This package imports no model code."""
