"""A change as Slurm takes it: lines for slurm.conf, commands for sacctmgr, and the submit module."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from fallow.replay.slurm.limits import TRES_NAMES
from fallow.replay.slurm.model import Setup
from fallow.replay.slurm.world import World
from fallow.slurm.scheduling import FLAG_PARAMETERS, NUMBER_PARAMETERS, WEIGHTS, Scheduling
from fallow.slurm.site import Qos, Site

# They wrap the site's own function, so the module sees each job as the site's rules have left it.
HOOK = (
    'local fallow_loaded, fallow = pcall(dofile, "/etc/slurm/fallow.lua")',
    'if fallow_loaded and type(fallow) == "table" then slurm_job_submit = fallow.after(slurm_job_submit) end',
)


@dataclass(frozen=True)
class Configuration:
    """Each of `lines` replaces the line with its key in slurm.conf, and `undo_lines` put the old values back.

    `module` is the text of fallow.lua, if the change needs it. It `predicts` if its table must be kept fresh.
    `names_nodes` is true if it holds node names that Fallow made up, which the site must replace.
    """

    lines: tuple[str, ...]
    undo_lines: tuple[str, ...]
    commands: tuple[str, ...]
    undo_commands: tuple[str, ...]
    module: str | None
    predicts: bool
    soft_limits: bool
    names_nodes: bool


def configuration_for(setup: Setup, world: World, partitions: tuple[str, ...] = ()) -> Configuration:
    """`partitions` are those that were replayed, if not all were."""
    site, rule = world.site, setup.submit
    # What was inferred is no part of the site's file. It is written only with priorities that were tuned against it.
    priorities_stay = _priorities(setup.scheduling) == _priorities(world.scheduling) and not rule.head_start
    old, new = _values(site.scheduling, site), _values(setup.scheduling, site)
    changed = [key for key in new if new[key] != old[key] and not (priorities_stay and key.startswith("Priority"))]
    if not priorities_stay and "prioritytype" not in site.lines:
        # Its default depends on the version.
        changed = list(dict.fromkeys(["PriorityType", *changed]))
    plugins = site.lines.get("jobsubmitplugins", "")
    lines = [f"{key}={new[key]}" for key in changed]
    unset = "was not set" if site.is_complete else "Slurm's default, since the site's own value was not given"
    undo_lines = [f"{key}={old[key]}" + ("" if key.lower() in site.lines else f"  # {unset}") for key in changed]
    if "PriorityType" in changed and not (site.version or "prioritytype" in site.lines):
        undo_lines[changed.index("PriorityType")] = "# PriorityType: unknown, since its default changed in Slurm 23.11"
    if rule.acts and "lua" not in plugins.lower():
        undo_lines.append(f"JobSubmitPlugins={plugins}" if plugins else f"# JobSubmitPlugins: none  # {unset}")
        lines.append(f"JobSubmitPlugins={','.join(filter(None, [plugins, 'lua']))}")
    commands, undo_commands = _cap_commands(setup, world)
    return Configuration(
        lines=tuple(lines),
        undo_lines=tuple(undo_lines),
        commands=commands,
        undo_commands=undo_commands,
        module=module_text(setup, world, partitions) if rule.acts else None,
        predicts=rule.predicts,
        soft_limits=rule.soft_margin is not None,
        names_nodes=bool(rule.short_nodes) and not world.cluster.has_real_names,
    )


def _priorities(settings: Scheduling) -> dict[str, str]:
    return {
        "PriorityType": "priority/multifactor" if settings.multifactor else "priority/basic",
        **{key: str(getattr(settings, field)) for key, field in WEIGHTS.items()},
        "PriorityWeightTRES": ",".join(f"{name}={weight:.12g}" for name, weight in settings.weight_tres) or "cpu=0",
        "PriorityFavorSmall": "YES" if settings.favor_small else "NO",
    }


def _values(settings: Scheduling, site: Site) -> dict[str, str]:
    """Lists keep the site's other options, since the line is replaced whole."""
    options = {item.partition("=")[0].lower(): item for item in _items(site, "schedulerparameters")}
    for name, (field, unit, *_) in NUMBER_PARAMETERS.items():
        if getattr(settings, field) != getattr(site.scheduling, field):
            options[name] = f"{name}={getattr(settings, field) // unit}"
    options |= {name: name for name in FLAG_PARAMETERS if getattr(settings, name)}
    select = [
        item for item in _items(site, "selecttypeparameters") if settings.least_loaded or item.upper() != "CR_LLN"
    ]
    return _priorities(settings) | {
        # slurm.conf takes no empty value, so a default stands in.
        "SchedulerParameters": ",".join(options.values()) or f"bf_interval={Scheduling().bf_interval_s}",
        "SelectTypeParameters": ",".join(select) or "CR_Core_Memory",
    }


def _items(site: Site, key: str) -> list[str]:
    return [item.strip() for item in site.lines.get(key, "").split(",") if item.strip()]


def _cap_commands(setup: Setup, world: World) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not setup.user_cap:
        return (), ()
    tres = TRES_NAMES[world.resource]
    names = world.jobs["qos"].fill_null("normal").str.to_lowercase().unique().sort()
    caps = {name: world.site.qos.get(name, Qos()).per_user.get(tres, -1) for name in names}
    looser = {name: cap for name, cap in caps.items() if not 0 <= cap <= setup.user_cap}

    def command(name: str, cap: int) -> str:
        return shlex.join(
            ["sacctmgr", "-i", "modify", "qos", "where", f"name={name}", "set", f"MaxTRESPerUser={tres}={cap}"]
        )

    return tuple(command(name, setup.user_cap) for name in looser), tuple(command(*item) for item in looser.items())


def module_text(
    setup: Setup, world: World, partitions: tuple[str, ...], more: Mapping[str, tuple[object, str]] | None = None
) -> str:
    """`more` has further settings, each with its remark."""
    rule, cluster = setup.submit, world.cluster
    values: dict[str, tuple[object, str]] = {"predictor": (rule.predictor, "limit, last-two or learned")}
    if rule.head_start:
        values["head_start"] = rule.head_start, "priority points for the smallest job"
        values["large_s"] = rule.large_s, "share of the cluster x expected seconds at which none are left"
        totals = {name: cluster.total(name) for name in ("gpus", "cpus")}
        totals = totals if any(totals.values()) else {"nodes": cluster.total("nodes")}
        values |= {name: (total, "in the cluster") for name, total in totals.items() if total}
    if rule.soft_margin:
        values["soft_margin"] = rule.soft_margin, "TimeMin is this times the expected run time"
    if rule.short_nodes:
        listed = ",".join(rule.short_nodes) if cluster.has_real_names else None
        values["short_nodes"] = listed, f"{len(rule.short_nodes)} of the nodes, as a host list in quotes"
        values["short_s"] = rule.short_s, "one-node jobs with a longer limit stay off them"
        values["node_cpus"] = rule.node_cpus, "a job with more may need several nodes"
        values["node_gpus"] = rule.node_gpus, "likewise"
    if partitions:
        values["partitions"] = ",".join(partitions), "other partitions' jobs are left alone; totals are for these"
    return _with_settings(values | dict(more or {}))


def _with_settings(values: Mapping[str, tuple[object, str]]) -> str:
    lines = (f"  {f'{name} = {_lua(value)},':<27} -- {remark}\n" for name, (value, remark) in values.items())
    template = files("fallow.recommend").joinpath("templates/fallow.lua").read_text()
    return template.replace("--SETTINGS\n", "".join(lines))


def _lua(value: object) -> str:
    if isinstance(value, str):
        escaped = re.sub(rb"[^A-Za-z0-9,._-]", lambda byte: b"\\%03d" % byte[0][0], value.encode())
        return f'"{escaped.decode()}"'
    return "nil" if value is None else repr(value)
