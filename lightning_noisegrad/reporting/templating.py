"""Rendering the Jinja templates of the HTML pages."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lightning_noisegrad.reporting.detector_text import format_error_rate


def render_template(template_name: str, **values: Any) -> str:
    """Return the file `template_name` of `templates/`, filled with `values`, whose text is HTML-escaped."""
    return _get_environment().get_template(template_name).render(**values)


@cache
def _get_environment() -> Environment:
    """Return the one environment, which keeps its compiled templates."""
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["percent"] = "{:.0%}".format
    environment.filters["error_rate"] = format_error_rate
    environment.filters["basename"] = lambda path: os.path.basename(str(path))
    return environment
