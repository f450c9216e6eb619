"""Compatibility with third-party models and LightningModules."""
