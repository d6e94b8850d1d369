"""Figures as people read them."""

from dataclasses import dataclass

from fallow.model.units import HOUR, format_duration, format_mib

UNKNOWN = "–"
BANNERS = {
    "generated": "This data is generated. No real cluster, job or person is behind any figure here.",
    "simulated_waits": "This log's start times and waits were made by a simulator. They are not measured.",
}


@dataclass(frozen=True)
class Answer:
    """`more` follows the text in a terminal. A page gives it further down."""

    question: str
    figure: str
    text: str
    basis: str | None
    caveat: str | None = None
    more: str = ""


@dataclass(frozen=True)
class Slice:
    key: str
    label: str
    hours: float
    pct: float


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 0:
        return f"−{number(-value)}"
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.1f}" if value >= 0.1 else f"{value:.1g}"


def percent(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 0.1:
        return "<0.1%"
    return f"{value:.1f}%" if 0 < value < 9.95 or 99.5 <= value < 100 else f"{value:,.0f}%"


def change(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return "0%" if abs(value) < 0.5 else f"{value:+,.0f}%".replace("-", "−")


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(seconds)


def size(mib: float | None) -> str:
    return UNKNOWN if mib is None else format_mib(mib)


def span(seconds: float | None) -> str:
    """Formats a time like `duration`, but down to microseconds."""
    if seconds is None or seconds >= 10:
        return duration(seconds)
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    value = seconds * scale
    return "0" if value < 0.05 else f"{value:.0f} {unit}" if value >= 9.95 else f"{value:.2g} {unit}"


def core_time(hours: float) -> str:
    return f"{number(hours)} core-hours" if hours >= 1 else f"{span(hours * HOUR)} of core time" if hours else "no time"
