"""Whether early stopping triggers at the right epoch."""
