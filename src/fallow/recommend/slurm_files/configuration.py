"""A change as Slurm takes it: lines for slurm.conf, commands for sacctmgr, and the submit module."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from fallow.recommend.slurm_files.submit_module import module_text
from fallow.replay.changes.base import QosLimit
from fallow.replay.changes.change_set import ChangeSet
from fallow.replay.changes.priority import THRESHOLD, PriorityChange, weight_scale
from fallow.replay.scenario import Scenario
from fallow.replay.slurm.submit import SubmitRule
from fallow.slurm.billing import parse_weights
from fallow.slurm.edits import Edit, assignment, modify
from fallow.slurm.scheduling import FLAG_PARAMETERS, NUMBER_PARAMETERS, WEIGHTS, Scheduling
from fallow.slurm.site import Site

_LONGEST_CYCLE_S, _HIGHEST_PRIORITY = 3600, 2**32 - 3
# The options that make a cycle longer or more frequent, or that rest on its reaching the end of the queue.
_DEEPENING = {"bf_max_job_test", "bf_max_job_user", "bf_window", "bf_interval"}


@dataclass(frozen=True)
class Configuration:
    """Each of `lines` replaces the setting with its key in slurm.conf, and `undo_lines` put the old values back.

    `module` is the text of fallow.lua, if the change needs it. It `predicts` if its table must be kept fresh.
    `commands` are for an accounting database that holds `cluster` alone. All weights grow by `weight_scale`.
    `settings` are lines for the table [notify] of Fallow's own settings.
    """

    lines: tuple[str, ...]
    undo_lines: tuple[str, ...]
    commands: tuple[str, ...]
    undo_commands: tuple[str, ...]
    cluster: str | None
    module: str | None
    predicts: bool
    weight_scale: int
    settings: tuple[str, ...] = ()


def configuration_for(
    change: ChangeSet, scenario: Scenario, partitions: tuple[str, ...] = (), more: Sequence[Edit] = ()
) -> Configuration:
    """`scenario` has the change applied, and `more` are its edits. `partitions` were replayed, if not all were."""
    site, rule, new = scenario.site, scenario.submit, scenario.scheduling
    needs_module = rule.acts and rule != SubmitRule.installed(site)
    moves_priorities = change.find(PriorityChange) or _weights(new) != _weights(site.scheduling)
    scale = weight_scale(site.scheduling) if moves_priorities else 1
    values = _priorities(site, new, scale) if moves_priorities else {}
    values["SchedulerParameters"] = _with_options(site, "SchedulerParameters", _scheduler_options(site, new, scale))
    if scale > 1:
        exempt = _scaled_option(site, "PreemptParameters", "min_exempt_priority", scale)
        values["PreemptParameters"] = _with_options(site, "PreemptParameters", exempt)
    for part in change.parts:
        values |= part.slurm_conf(site)
    if rule.acts:
        values["JobSubmitPlugins"] = with_items(site, "JobSubmitPlugins", "lua")
    limits = [*_thresholds(site, scale), *(limit for part in change.parts for limit in part.qos_limits(scenario))]
    commands = [edit for edit in more if edit.of == "sacctmgr"]
    commands += [modify("qos", {"name": name}, f"{limit}={new}", f"{limit}={old}") for name, limit, old, new in limits]
    lines, undo_lines = edited(site, values) if any(part.needs_slurm for part in change.parts) else ((), ())
    return Configuration(
        lines=(*lines, *(edit.do for edit in more if edit.of == "slurm.conf")),
        undo_lines=(*undo_lines, *(edit.undo for edit in reversed(more) if edit.of != "sacctmgr")),
        commands=tuple(edit.do for edit in commands),
        undo_commands=tuple(edit.undo for edit in reversed(commands) if edit.undo),
        cluster=min(site.clusters) if commands else None,
        settings=tuple(edit.do for edit in more if edit.of == "settings"),
        module=module_text(scenario, partitions) if needs_module else None,
        predicts=needs_module and rule.predicts,
        weight_scale=scale,
    )


def edited(site: Site, values: Mapping[str, str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The lines for the values that differ from the site's, and those that undo them, in the site's own spelling."""
    defaults = _weights(site.scheduling)
    lines, undo_lines = [], []
    for key, value in values.items():
        given = site.lines.get(key.lower(), "")
        old = given or defaults.get(key, "")
        if value.lower() != old.lower():
            lines.append(assignment(key, value))
            undo_lines.append(assignment(key, old) + ("" if given else "  # was not set"))
    return tuple(lines), tuple(undo_lines)


def with_items(site: Site, key: str, *items: str) -> str:
    """The site's list setting `key`, with any of the items that it lacks appended."""
    listed = {item.lower().removeprefix("job_submit/") for item in site.list_setting(key)}
    added = [item for item in items if item not in listed]
    return ",".join([*site.list_setting(key), *added]) if added else site.lines[key.lower()]


def _weights(settings: Scheduling) -> dict[str, str]:
    return {
        "PriorityType": "priority/multifactor" if settings.multifactor else "priority/basic",
        **{key: str(getattr(settings, field)) for key, field in WEIGHTS.items()},
        "PriorityFavorSmall": "YES" if settings.favor_small else "NO",
    }


def _priorities(site: Site, new: Scheduling, scale: int) -> dict[str, str]:
    old = _weights(site.scheduling)
    values = {key: value for key, value in _weights(new).items() if value != old[key]}
    if not site.scheduling.multifactor:
        # Clear the weights that the basic plugin ignores, or multifactor would bring them into force.
        values["PriorityWeightTRES"] = ""
    elif scale > 1:
        # From the site's own line, since the model knows only some of the resources.
        weights = parse_weights(site.lines.get("priorityweighttres", ""), "PriorityWeightTRES", allow_negative=True)
        scaled = (f"{w.name}={(Decimal(str(w.number)) * scale).normalize():f}{w.suffix}" for w in weights)
        values["PriorityWeightTRES"] = ",".join(scaled)
    return values


def _scheduler_options(site: Site, new: Scheduling, scale: int) -> dict[str, int | None]:
    """The SchedulerParameters to set. A value of None stands for a flag."""
    old = site.scheduling
    options: dict[str, int | None] = {
        name: getattr(new, field) // unit
        for name, (field, unit, *_) in NUMBER_PARAMETERS.items()
        if getattr(new, field) != getattr(old, field)
    }
    # That one is written to PreemptParameters.
    options.pop("min_exempt_priority", None)
    options |= {name: None for name, flag in FLAG_PARAMETERS.items() if getattr(new, flag) > getattr(old, flag)}
    if _DEEPENING & options.keys():
        # The replay's cycles always finish. Without this flag, a real one ends at its first pause on a busy cluster.
        options["bf_continue"] = None
    if {"bf_interval", "bf_max_job_test"} & options.keys():
        # bf_max_time defaults to bf_interval. Set it so that a cycle keeps today's time for each job that it tests.
        given = site.option("SchedulerParameters", "bf_max_time") or ""
        today_s = int(given) if given.isdecimal() and 0 < int(given) <= _LONGEST_CYCLE_S else old.bf_interval_s
        needed_s = -(-today_s * max(new.bf_max_job_test, old.bf_max_job_test) // old.bf_max_job_test)
        options["bf_max_time"] = min(needed_s, _LONGEST_CYCLE_S)
    return options | _scaled_option(site, "SchedulerParameters", "bf_min_prio_reserve", scale)


def _scaled_option(site: Site, key: str, name: str, scale: int) -> dict[str, int | None]:
    given = site.option(key, name) or ""
    return {name: min(int(given) * scale, _HIGHEST_PRIORITY)} if scale > 1 and given.isdecimal() else {}


def _with_options(site: Site, key: str, options: Mapping[str, int | None]) -> str:
    """The site's list setting `key`, with each option replacing the one of the same name, or else appended."""
    if not options:
        return site.lines.get(key.lower(), "")
    texts = {name: name if value is None else f"{name}={value}" for name, value in options.items()}
    names = [item.partition("=")[0].lower() for item in site.list_setting(key)]
    kept = (texts.get(name, item) for name, item in zip(names, site.list_setting(key), strict=True))
    return ",".join([*kept, *(text for name, text in texts.items() if name not in names)])


def _thresholds(site: Site, scale: int) -> Iterator[QosLimit]:
    for name, qos in site.qos.items():
        if scale > 1 and site.enforces_limits and (given := qos.listed.get(THRESHOLD, "")).isdecimal():
            # sacctmgr sets it only under this short spelling.
            yield QosLimit(name, "MinPrioThresh", int(given), min(int(given) * scale, _HIGHEST_PRIORITY))
