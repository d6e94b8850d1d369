"""The sentences and the table about named scenarios, which the terminal and each scenario's note share."""

from pathlib import Path

import polars as pl

from fallow.model.cluster import RESOURCE_NOUNS, Resource
from fallow.model.units import counted, listed
from fallow.recommend.evaluation.caveats import divergence_text, fit_figures
from fallow.recommend.evaluation.headroom import Headroom
from fallow.recommend.evaluation.job_changes import JobChanges
from fallow.recommend.evaluation.results import ScenarioResult
from fallow.recommend.evaluation.support import fits_poorly
from fallow.recommend.slurm_files.folders import Folder
from fallow.recommend.whatif import WhatIf
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.load import Load
from fallow.report.render.figures import UNKNOWN, change, duration, number, percent
from fallow.report.render.output import frame_table
from fallow.report.render.terminal import banner_lines, wrapped
from fallow.report.scenarios import advice, policy, sharing
from fallow.system.text import printable

_WITHHELD = {
    "unfit": "Nothing was written, because some jobs could never run under it.",
    "harmful": "Nothing was written, because this change does harm.",
    "decision": "This is the site's own decision, so its files are written only with --allow-policy-change.",
    "not_shards": "Of the ways to share GPUs, Fallow writes the configuration for shards only.",
}


def action(changes: ChangeSet, resource: Resource) -> str:
    parts = [part.action(resource) or f"let light jobs share GPUs, as {part.name}" for part in changes.parts]
    text = ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "change nothing"
    return text[0].upper() + text[1:]


def figures(scenario: ScenarioResult, today: ScenarioResult, resource: Resource) -> list[tuple[str, str, str]]:
    """Labels, with today's value and the scenario's."""
    noun, pair = RESOURCE_NOUNS[resource], (today, scenario)
    rows = {
        "Mean wait": (duration(own.stats.mean_wait_s) for own in pair),
        "99th-percentile wait": (duration(own.stats.p99_wait_s) for own in pair),
        f"{noun[0].upper()}{noun[1:]}s": (number(own.capacity) for own in pair),
        "Use": (percent(own.used_pct) for own in pair),
        "Longest run": (duration((own.job_changes or JobChanges()).longest_run_s) for own in pair),
    }
    return [(label, before, after) for label, (before, after) in rows.items()]


def sentences(scenario: ScenarioResult, resource: Resource, quote: policy.Quote = printable) -> list[str]:
    """A short paragraph each on waits, hours, people, and what is assumed."""
    jobs = scenario.job_changes or JobChanges()
    topics = [
        [_waits(scenario), _headroom(scenario)],
        [hours(jobs, resource), costs(jobs)],
        [sharing.costs(scenario.sharing)] if scenario.sharing else [],
        [] if scenario.by_size is None else [advice.who_loses(scenario, resource), policy.losers(scenario, quote)],
        [f"It does harm: {advice.harm(scenario)}."] if scenario.refused else [],
        ["Assumed:", *scenario.assumptions, _under_assumptions(scenario, resource)] if scenario.assumptions else [],
    ]
    return [text for topic in topics if (text := " ".join(filter(None, topic)))]


def hours(jobs: JobChanges, resource: Resource) -> str:
    unit = f"{RESOURCE_NOUNS[resource]}-hours"
    amounts = {"frees": jobs.freed_hours, "gains": jobs.gained_hours, "loses": jobs.lost_hours}
    parts = [f"{verb} {number(round(amount))}" for verb, amount in amounts.items() if abs(amount) >= 0.5]
    text = f"It {listed(parts)} {unit}." if parts else ""
    if (own := jobs.preemptible_hours - jobs.gained_hours) >= 0.5 and jobs.lost_hours:
        text += f" The accounts' jobs complete {number(own)} {unit} in the tier."
    return text.strip()


def costs(jobs: JobChanges) -> str:
    """What the change does to users' jobs."""
    texts = []
    if jobs.ended_jobs:
        woken = f", of which {jobs.woken_jobs:,.0f} would have worked again and must start over" * bool(jobs.woken_jobs)
        texts.append(f"It ends {counted(jobs.ended_jobs, 'job')}{woken}.")
    if jobs.resized_jobs:
        failing = f", and {jobs.undersized_jobs:,.0f} then fail and run again" * (jobs.undersized_jobs >= 0.5)
        texts.append(f"Requests shrink for {counted(jobs.resized_jobs, 'job')}{failing}.")
    if jobs.shortened_jobs:
        split = f", and {jobs.split_jobs:,.0f} must run in pieces" * bool(jobs.split_jobs)
        texts.append(f"Users must lower the time limit of {counted(jobs.shortened_jobs, 'job')}{split}.")
    if jobs.moved_jobs:
        texts.append(f"A new partition runs {counted(jobs.moved_jobs, 'job')}.")
    return " ".join(texts)


def withheld(folder: Folder) -> str | None:
    if missing := folder.files.missing:
        needed = listed([found.what for found in missing])
        return f"To tell what is safe here, Fallow needs {needed}. On the cluster, run:"
    if folder.withheld == "unsafe":
        return f"Nothing was written, because it would not be safe here: {folder.obstacle}."
    return folder.withheld and _WITHHELD[folder.withheld]


def side_by_side(result: WhatIf, out: Path) -> str:
    today, parts = result.baseline, banner_lines(result.traits)
    parts += [f"{replayed(result)}  [{today.basis}]\n{wrapped(' '.join(about_fit(result)), '  ')}\n", _table(result)]
    for nth, folder in enumerate(result.folders, 1):
        lines = [printable(f"{nth}. {folder.scenario.name}  [{folder.scenario.basis}]")]
        lines.append(wrapped(printable(f"{action(folder.change, result.resource)}."), "   "))
        lines += [wrapped(printable(text), "   - ", "     ") for text in about_scenario(result, folder)]
        parts.append("\n".join([*lines, printable(f"   See {out / folder.path}"), ""]))
    return "\n".join(parts)


def replayed(result: WhatIf) -> str:
    today = result.baseline
    return f"{counted(today.stats.jobs, 'job')}, replayed {today.replays} times for each scenario"


def about_fit(result: WhatIf) -> list[str]:
    said, fit = [notice.text for notice in result.baseline.notices], result.fit
    if fit and fits_poorly(fit):
        said += ["Do not act on these waits: any gain could be the replay's own error.", divergence_text(fit)]
    elif fit and fit.grade == "good":
        said.insert(0, f"The replay fits the record well: one run gives {fit_figures(fit)}.")
    return said


def about_scenario(result: WhatIf, folder: Folder) -> list[str]:
    scenario, today = folder.scenario, result.baseline
    texts = [*map(str, scenario.notices)]
    if (scenario.stats, scenario.used_pct) != (today.stats, today.used_pct):
        texts += sentences(scenario, result.resource)
    if folder.files.missing:
        texts.append("Its note says which settings are missing for a configuration to be written.")
    elif why := withheld(folder):
        texts.append(why)
    return texts


def compared(result: WhatIf) -> list[dict[str, str]]:
    """The table's cells by heading, for today and for each scenario."""
    rows = []
    for nth, scenario in enumerate((result.baseline, *result.scenarios)):
        jobs = scenario.job_changes or JobChanges()
        cells = {
            "change": change(scenario.mean_wait_change_pct),
            "range": advice.interval(scenario),
            "use": percent(scenario.used_pct),
            "won": number(round(jobs.freed_hours + jobs.gained_hours)),
            "lost": number(round(jobs.lost_hours)),
            "more work": _more_work(scenario),
        }
        cells = cells if nth else dict.fromkeys(cells, "") | {"use": cells["use"]}
        rows.append({" ": str(nth or "today"), "mean wait": duration(scenario.stats.mean_wait_s), **cells})
    return rows


def _table(result: WhatIf) -> str:
    table = pl.DataFrame(compared(result))
    legend = (
        f"Won and lost are {RESOURCE_NOUNS[result.resource]}-hours. The range is that of chance. More work is what "
        "would fit at today's waits."
    )
    return f"{''.join(frame_table(table, right=tuple(table.columns)))}\n{wrapped(legend)}\n"


def _more_work(scenario: ScenarioResult) -> str:
    if not (room := _room(scenario)):
        return UNKNOWN
    return ("<" if room.load_pct < 0 else ">") * room.at_least + change(room.more_work_pct)


def _room(scenario: ScenarioResult) -> Headroom | None:
    """Another load alone leaves today's headroom, which says nothing."""
    is_load = scenario.change and scenario.change.parts and not scenario.change.without(Load).parts
    return None if is_load else scenario.headroom


def _waits(scenario: ScenarioResult) -> str:
    if scenario.mean_wait_change_pct is None:
        return ""
    spread = f" ({advice.interval(scenario)} in single replays)" if scenario.mean_wait_change_range_pct else ""
    return f"The mean wait moves by {change(scenario.claimed_change_pct)}{spread}."


def _headroom(scenario: ScenarioResult) -> str:
    if not (room := _room(scenario)):
        return ""
    if abs(room.more_work_pct) < 0.5:
        return "No more work would fit at today's waits."
    is_more = room.more_work_pct > 0
    how = "Over" if room.at_least else "About"
    return f"{how} {abs(room.more_work_pct):.0f}% {'more' if is_more else 'less'} work would fit at today's waits."


def _under_assumptions(scenario: ScenarioResult, resource: Resource) -> str:
    sides = [own for own in (*scenario.variants, scenario) if own.mean_wait_change_pct is not None and own.job_changes]
    if len(sides) < 2:
        return ""
    waits = sorted(own.mean_wait_change_pct or 0 for own in sides)
    jobs = [own.job_changes for own in sides if own.job_changes]
    net = sorted(round(own.freed_hours + own.gained_hours - own.lost_hours) for own in jobs)
    text = f"Over that range, the mean wait moves by {change(waits[0])} to {change(waits[-1])}"
    won = f", and the net gain is {number(net[0])} to {number(net[-1])} {RESOURCE_NOUNS[resource]}-hours"
    return f"{text}{won * (net[0] != net[-1])}."
