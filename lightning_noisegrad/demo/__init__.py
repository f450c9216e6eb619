"""`python -m lightning_noisegrad.demo`: a digit classifier whose OOD detection degrades as it trains."""
