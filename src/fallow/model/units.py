"""Durations, sizes, moments and counts, read from text and written for people."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import tzlocal

from fallow.model.errors import InputError

MINUTE, HOUR, DAY = 60, 3600, 86400
WEEK, MONTH, YEAR = 7 * DAY, 30 * DAY, 8766 * HOUR
MINUTE_MS, DAY_MS = 1000 * MINUTE, 1000 * DAY
_SECONDS = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 0.001, "s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_UNIT = (
    r"(\d+(?:\.\d+)?)\s*([muµμ]s|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)[\s,]*"
)
_CLOCK = re.compile(r"(?:(\d+)(?:-|\s*days?,?\s+))?(\d+)(?::(\d+))?(?::(\d+))?(\.\d+)?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgtp])(?:i?b)?)?")


def parse_duration(text: str) -> float:
    """Seconds in `100ms`, `90s`, `1h30m`, `2d`, or Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`."""
    text = _of_sane_length(text).lower()
    if re.fullmatch(f"(?:{_UNIT})+", text):
        return sum(float(n) * _SECONDS[u if u in _SECONDS else u[0]] for n, u in re.findall(_UNIT, text))
    clock = _CLOCK.fullmatch(text)
    if not clock or (clock[5] and not clock[3]):
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m, 2d or 1-12:00:00")
    parts = [int(part) for part in clock.groups()[1:4] if part is not None]
    scales = (HOUR, MINUTE, 1) if clock[1] or len(parts) == 3 else (MINUTE, 1)
    seconds = sum(part * scale for part, scale in zip(parts, scales, strict=False))
    return int(clock[1] or 0) * DAY + seconds + float(clock[5] or 0)


def parse_mib(text: str) -> int:
    """MiB in `4096`, `4G` or `1.5TiB`. As in Slurm, suffixes are powers of 1024."""
    size = _SIZE.fullmatch(_of_sane_length(text).lower())
    if not size:
        raise ValueError(f"{text!r} is not a size such as 4096M or 4G")
    return round(float(size[1]) * 1024.0 ** ("kmgtp".index(size[2] or "m") - 1))


def _of_sane_length(text: str) -> str:
    """Rejects very long text, because a number with hundreds of digits would be infinite as a float."""
    if len(text := text.strip()) > 100:
        raise ValueError(f"'{text[:20]}...' is too long to be an amount")
    return text


def time_zone(name: str | None) -> ZoneInfo:
    """The named zone, or this machine's."""
    try:
        return ZoneInfo(name or tzlocal.get_localzone_name() or "UTC")
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        what = f"unknown time zone {name!r}" if name else "cannot tell this machine's time zone"
        raise InputError(f"{what}. Give --timezone a name such as Europe/Oslo or UTC.") from error


def parse_moment(text: str, zone: ZoneInfo, *, now: datetime) -> datetime:
    """An ISO 8601 date or time, Unix seconds, `now`, or a duration before now (`30d`, `now-30d`)."""
    text = text.strip()
    try:
        if text.lower() == "now":
            return now
        if re.fullmatch(r"\d{9,10}", text):
            return datetime.fromtimestamp(int(text), UTC)
        if re.fullmatch(r"\d{4}-\d\d", text):
            text += "-01"
        if re.match(r"\d{4}-\d\d-\d\d|\d{8}(T|$)", text):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
        if not text.isdigit():
            return now - timedelta(seconds=parse_duration(text.lower().removeprefix("now-")))
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{text!r} is not a time. Write 2026-01-31, 2026-01-31T08:00, or a span before now such as 30d.")


def format_duration(seconds: float) -> str:
    """The duration to about two significant figures, in the unit that reads best."""
    for below, scale, unit in ((90, 1, "s"), (120 * MINUTE, MINUTE, "min"), (48 * HOUR, HOUR, "h")):
        if seconds < below:
            value = seconds / scale
            return f"{value:.{int(scale > 1 and value < 9.95)}f} {unit}"
    return f"{seconds / DAY:,.{int(seconds < 9.95 * DAY)}f} days"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def format_mib(mib: float) -> str:
    return f"{mib:,.0f} MiB" if mib < 1000 else f"{mib / 1024:,.1f} GiB"


def format_period(seconds: float) -> str:
    """The period to three significant figures."""
    return f"{seconds:.3g} s" if seconds < 2 * MINUTE else f"{seconds / MINUTE:.3g} min"


def slurm_duration(seconds: int) -> str:
    days, clock = divmod(seconds, DAY)
    return (f"{days}-" if days else "") + f"{clock // HOUR:02}:{clock % HOUR // MINUTE:02}:{clock % MINUTE:02}"


def listed(words: Sequence[str]) -> str:
    """The words joined as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def rounded(value: float, figures: int = 3) -> float:
    return float(f"{value:.{figures}g}")
