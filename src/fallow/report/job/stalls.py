"""Where a watched program was while its GPUs stood idle, and its named phases, as text."""

from typing import Any

from fallow.analysis.job.profile import Profile
from fallow.analysis.stalls.causes import CAUSES
from fallow.analysis.stalls.stacks import short_name
from fallow.analysis.stalls.study import role_words
from fallow.model.units import format_period
from fallow.report.render.figures import percent
from fallow.report.render.terminal import wrapped
from fallow.system.text import printable

# Idle time at either end is shown only with a finding about it.
_PARTS = {
    "start": ("Before the work began, the GPU stood idle", {"idle_head", "never_used", "idle_memory"}),
    "end": ("After the work ended, the GPU stood idle", {"idle_tail", "idle_memory"}),
}
_LEAST_IDLE_PCT, _LEAST_SHARE_PCT, _LEAST_UNPLACED_PCT = 2, 2, 20


def place_tables(profile: Profile) -> list[tuple[str, list[dict[str, Any]]]]:
    """A sentence and its rows, for each part of the run that has places worth showing."""
    if not (stalls := profile.stalls):
        return []
    rules = {finding.rule for finding in profile.findings}
    leads = {part: f"{lead} here:" for part, (lead, shown_with) in _PARTS.items() if rules & shown_with}
    if (stalls.idle_pct or 0) >= _LEAST_IDLE_PCT:
        leads = {"work": f"Once at work, the GPU stood idle for {percent(stalls.idle_pct)} of the time, here:"} | leads
    if (stalls.unplaced_pct or 0) >= _LEAST_UNPLACED_PCT:
        gaps = f"For {percent(stalls.unplaced_pct)} of its working time, the GPU was idle in gaps too short to place."
        leads["gaps"] = f"{gaps} They lie somewhere in the main thread's time, which went here:"
    rows = [_row(place) for place in stalls.places.to_dicts() if place["share_pct"] >= _LEAST_SHARE_PCT]
    return [(lead, own) for part, lead in leads.items() if (own := [row for row in rows if row["part"] == part])]


def place_lines(profile: Profile) -> list[str]:
    lines = []
    for lead, rows in place_tables(profile):
        lines += wrapped(lead, "  ").splitlines()
        for row in rows[:5]:
            lines.append(
                f"  {percent(row['share_pct']):>5}  {', '.join(filter(None, (row['function'], row['where'])))}"
            )
            details = row["who"], row["why"], row["inside"] and f"inside {row['inside']}"
            caller = row["callers"] and f"called from {row['callers'].partition(' ← ')[0]}"
            lines += wrapped(" · ".join(filter(None, (*details, caller))), " " * 9).splitlines()
    return ["", "Where the GPU waited", *map(printable, lines)] if lines else []


def phase_rows(profile: Profile) -> list[dict[str, str]]:
    known = {"SM activity": "sm_active_pct", "Busy time": "busy_pct"}
    known = {heading: name for heading, name in known.items() if profile.phases[name].count()}
    return [
        {"Phase": printable(phase["name"]), "Times": f"{phase['count']:,}", "Took": format_period(phase["run_s"])}
        | {heading: percent(phase[name]) for heading, name in known.items()}
        for phase in profile.phases.to_dicts()
    ]


def _row(place: dict[str, Any]) -> dict[str, Any]:
    return place | {
        "function": place["function"] or f"({place['program']}, with no stack)",
        "where": place["file"] and f"{short_name(place['file'])}:{place['line']}",
        "who": role_words(place["role"], place["processes"], place["program"] if place["role"] == "child" else None),
        "why": CAUSES[place["cause"]][0] if place["cause"] else "" if place["part"] == "gaps" else "Cause unknown",
    }
