"""Presenting results: images, logger calls, the verdict text, the HTML report and `compare`."""
