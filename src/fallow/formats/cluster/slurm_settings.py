"""The scheduler's settings, from slurm.conf, `scontrol show config` and `scontrol show partitions`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fallow.formats.cluster.slurm_conf import Entry, conf_entries
from fallow.model.errors import InputError
from fallow.model.units import parse_duration
from fallow.slurm import scheduling
from fallow.slurm.billing import Weights, parse_weights
from fallow.slurm.scheduling import FLAG_PARAMETERS, NUMBER_PARAMETERS, Scheduling, Version
from fallow.slurm.site import WHOLE_FILE_KEYS, Partition, Site

_UNSET = ("", "(null)", "n/a", "none")
_MODELLED_FLAGS = (
    "SMALL_RELATIVE_TO_TIME", "ACCRUE_ALWAYS", "MAX_TRES", "MAX_TRES_GRES", "NO_NORMAL_ALL", "NO_NORMAL_ASSOC",
    "NO_NORMAL_PART", "NO_NORMAL_QOS", "NO_NORMAL_TRES", "CALCULATE_RUNNING",
)  # fmt: skip
MODELLED_TRES = ("cpu", "mem", "node", "gres/gpu")
# Settings that the model lacks, with the values at which they have no effect.
_INERT = {
    "PreemptType": "preempt/none",
    "PriorityUsageResetPeriod": "",
    "PrioritySiteFactorPlugin": "site_factor/none",
    "OverTimeLimit": "0|0 min",
    "CompleteWait": "0|0 sec",
    "TopologyPlugin": "topology/(none|default|flat)",
    "JobSubmitPlugins": "",
    "Licenses": "",
    "SuspendProgram": "",
    "SelectType": "select/cons_t?res",
}
# Settings whose values are the site's own words, which an anonymised report must not hold.
_PRIVATE = ("Licenses", "SuspendProgram")
_INERT_IN_PARTITIONS = {
    "OverSubscribe": "no",
    "ExclusiveUser": "no",
    "MaxCPUsPerNode": "unlimited",
    "LLN": "no",
    "State": "up",
}


def is_settings(text: str) -> bool:
    keys = "PartitionName|NodeName|ClusterName|SlurmctldHost|Priority[A-Za-z]+|Scheduler[A-Za-z]+|SelectType[A-Za-z]*"
    return re.search(rf"(?im)^\s*(?:(?:{keys})\s*=|Include\s)", text) is not None


def parse_version(text: str) -> Version:
    found = re.fullmatch(r"(?:slurm[ -]?(?:wlm )?)?(\d\d)\.(\d\d?)(?:\.(\d+))?(?:[-.]\S*)?", text.strip().lower())
    if not found:
        raise InputError(f"{text!r} is not a version of Slurm such as 24.11.5. `sinfo --version` prints yours.")
    return tuple(int(part) for part in found.groups() if part)


def read_settings(files: Mapping[Path, str], version: Version | None = None) -> Site:
    """Merges the files' settings. A later file wins, and a whole slurm.conf also resets the settings that it omits."""
    lines: Entry = {}
    origins: dict[str, str] = {}
    partitions: dict[str, Partition] = {}
    unmodelled: list[str] = []
    for path, text in files.items():
        default: Entry = {}
        entries = list(conf_entries(text, path))
        if any(kind == "setting" and key in entry for _, kind, entry in entries for key in WHOLE_FILE_KEYS):
            lines = {key: value for key, value in lines.items() if key == "slurm_version"}
        for where, kind, entry in entries:
            if kind == "partitionname" and entry[kind].upper() == "DEFAULT":
                default |= entry
            elif kind == "partitionname":
                partitions[entry[kind]] = _partition(default | entry, where)
                unmodelled += [f"{line} in a partition" for line in _active(default | entry, _INERT_IN_PARTITIONS)]
            elif kind == "nodename" and entry.get("weight", "1") != "1":
                unmodelled.append("Weight of nodes")
            elif kind == "setting":
                lines |= entry
                origins |= dict.fromkeys(entry, where)
    lines = {key: "" if value.lower() in _UNSET else value for key, value in lines.items()}
    version = version or (parse_version(lines["slurm_version"]) if lines.get("slurm_version") else None)
    fields: dict[str, Any] = {}
    for key, value in lines.items():
        try:
            fields |= _fields(key, value, unmodelled) if value else {}
        except ValueError as error:
            raise InputError(f"{origins[key]}: {error}.") from error
    if "multifactor" not in fields:
        # If the version is unknown, weights imply multifactor: nobody sets them for a plugin that ignores them.
        weighted = any(key.startswith("priorityweight") for key in lines)
        fields["multifactor"] = version >= scheduling.MULTIFACTOR_BY_DEFAULT_SINCE if version else weighted
    unmodelled += _active(lines, _INERT)
    return Site(Scheduling(**fields), version, lines, partitions, unmodelled=tuple(dict.fromkeys(unmodelled)))


def _fields(key: str, value: str, unmodelled: list[str]) -> dict[str, Any]:
    for name, field in scheduling.WEIGHTS.items():
        if key == name.lower():
            return {field: _whole(name, value)}
    for name, field in scheduling.PERIODS.items():
        if key == name.lower():
            seconds = round(min(parse_duration(value), 2**31))
            return {field: seconds if field == "half_life_s" else max(60, seconds)}
    items = [item.strip() for item in value.split(",") if item.strip()]
    match key:
        case "prioritytype":
            return {"multifactor": "multifactor" in value.lower()}
        case "schedulertype":
            return {"backfill": "backfill" in value.lower()}
        case "priorityfavorsmall":
            return {"favor_small": value.lower() in ("yes", "true", "1", "up")}
        case "selecttypeparameters":
            return {"least_loaded": "CR_LLN" in value.upper()}
        case "priorityflags":
            unmodelled += [f"PriorityFlags={flag}" for flag in items if flag.upper() not in _MODELLED_FLAGS]
            return {"priority_flags": tuple(flag.upper() for flag in items)}
        case "priorityweighttres":
            weights = [(name.lower(), _weight(weight)) for name, _, weight in (item.partition("=") for item in items)]
            unmodelled += [f"PriorityWeightTRES for {name}" for name, _ in weights if name not in MODELLED_TRES]
            return {"weight_tres": tuple(pair for pair in weights if pair[0] in MODELLED_TRES)}
        case "schedulerparameters":
            # If an option appears twice, Slurm takes the first.
            return dict(reversed([*_parameters(items, unmodelled)]))
    return {}


def _parameters(items: list[str], unmodelled: list[str]) -> Iterator[tuple[str, Any]]:
    for item in items:
        name, _, value = item.lower().partition("=")
        if name in FLAG_PARAMETERS:
            yield name, True
        elif name == "bf_interval" and value == "-1":
            yield "backfill", False
        elif name in NUMBER_PARAMETERS and value != "-1":
            parameter = NUMBER_PARAMETERS[name]
            # Slurm keeps its default in place of a value that is out of range.
            if parameter.least <= (number := _whole(name, value)) <= parameter.most:
                yield parameter.field, number * parameter.unit
        elif name not in ("bf_continue", "bf_max_time"):
            # Those two options matter only for slow or interrupted cycles, and a modelled cycle takes no time.
            unmodelled.append(f"SchedulerParameters={item}")


def _partition(entry: Entry, where: str) -> Partition:
    names = ("PriorityTier", "PriorityJobFactor")
    default = entry.get("priority", "1")
    try:
        tier, factor = (min(65533, _whole(name, entry.get(name.lower(), default))) for name in names)
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from error
    qos = entry.get("qos", "").lower()
    weights = _billing_weights(entry.get("tresbillingweights", ""))
    return Partition(tier, factor, None if qos in _UNSET else qos, weights, entry)


def _billing_weights(text: str) -> Weights | None:
    try:
        return () if text.lower() in _UNSET else parse_weights(text)
    except ValueError:
        return None


def _active(entry: Entry, inert: Mapping[str, str]) -> list[str]:
    values = {name: entry.get(name.lower(), "") for name in inert}
    return [
        f"{name}={value}" if name not in _PRIVATE else name
        for name, value in values.items()
        if value.lower() not in _UNSET and not re.fullmatch(inert[name], value.lower())
    ]


def _whole(name: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise ValueError(f"{name}={text} is not a whole number")
    return int(text)


def _weight(text: str) -> float:
    if not re.fullmatch(r"-?[0-9]{1,10}(\.[0-9]*)?", text):
        raise ValueError(f"{text!r} in PriorityWeightTRES is not a number")
    return float(text)
