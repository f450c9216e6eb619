"""The only orchestration: one engine evaluates weights and finalizes a run, for the callbacks and `audit`."""
