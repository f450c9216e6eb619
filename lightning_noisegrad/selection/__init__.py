"""Decisions that follow from a run's history: when to stop, and which weights to keep. Plain values only."""
