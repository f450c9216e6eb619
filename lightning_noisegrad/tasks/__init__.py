"""One `Task` for each kind of model output: its logit and label layouts, its metric and its captions."""
