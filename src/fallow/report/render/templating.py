"""Jinja, as pages, notes and mails use it. Views for the terminal do without it."""

from typing import Any

from jinja2 import Environment, StrictUndefined

from fallow.model.units import counted
from fallow.report.render.figures import change, duration, number, percent, size, span


def templates(kind: type[Environment] = Environment, **options: Any) -> Environment:
    """An environment for templates, with the figures' formatters as filters."""
    environment = kind(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)
    environment.filters |= {f.__name__: f for f in (number, percent, change, duration, size, span, counted)}
    return environment
