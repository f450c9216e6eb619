"""The Lightning side: when to run, on what, and where to log."""
