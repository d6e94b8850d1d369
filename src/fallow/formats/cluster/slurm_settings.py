"""The scheduler's settings, from slurm.conf, `scontrol show config` and `scontrol show partitions`."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fallow.formats.cluster.slurm_conf import Entry, conf_entries, time_limit, whole_number
from fallow.formats.cluster.unmodelled import unmodelled_in
from fallow.model.errors import InputError
from fallow.model.units import MINUTE, parse_duration
from fallow.slurm import scheduling
from fallow.slurm.billing import Weights, parse_weights
from fallow.slurm.scheduling import (
    FLAG_PARAMETERS,
    MODELLED_TRES,
    NUMBER_PARAMETERS,
    Scheduling,
    Version,
    parse_version,
)
from fallow.slurm.site import UNSET, WHOLE_FILE_KEYS, Partition, Site, Unmodelled


def is_settings(text: str) -> bool:
    keys = "PartitionName|NodeName|ClusterName|SlurmctldHost|JobRequeue|AccountingStorageEnforce"
    keys += "|(?:Priority|Preempt|Scheduler|Select)[A-Za-z]+"
    return re.search(rf"(?im)^\s*(?:(?:{keys})\s*=|Include\s)", text) is not None


def read_settings(files: Mapping[Path, str], version: Version | None = None, base: Site | None = None) -> Site:
    """Merges the files' settings. A later file wins, and a whole slurm.conf also resets the settings that it omits.

    With a `base`, the files are edits to that site. One that describes no nodes only adds to its partitions' lines.
    """
    lines: Entry = dict(base.lines) if base else {}
    node_lines: list[Entry] = []
    origins: dict[str, str] = {}
    partitions: dict[str, Partition] = dict(base.partitions) if base else {}
    unmodelled: list[Unmodelled] = []
    for path, text in files.items():
        default: Entry = {}
        entries = list(conf_entries(text, path))
        if any(kind == "setting" and key in entry for _, kind, entry in entries for key in WHOLE_FILE_KEYS):
            lines = {key: value for key, value in lines.items() if key == "slurm_version"}
        if base and {"nodename", "partitionname"} <= {kind for _, kind, _ in entries}:
            partitions = {}
        for where, kind, entry in entries:
            if kind == "partitionname" and entry[kind].upper() == "DEFAULT":
                default |= entry
            elif kind == "partitionname":
                kept = partitions.get(entry[kind], Partition()).lines if base else {}
                partitions[entry[kind]] = _partition({**kept, **default, **entry}, where)
                unmodelled += unmodelled_in(kind, default | entry)
            elif kind == "setting":
                lines |= entry
                origins |= dict.fromkeys(entry, where)
            else:
                unmodelled += unmodelled_in(kind, entry)
                node_lines += [entry] * (kind == "nodename" and "cputot" not in entry)
    lines = {key: "" if value.lower() in UNSET else value for key, value in lines.items()}
    version = version or (parse_version(lines["slurm_version"]) if lines.get("slurm_version") else None)
    fields: dict[str, Any] = {}
    for key, value in lines.items():
        try:
            fields |= fields_of(key, value) if value else {}
        except ValueError as error:
            raise InputError(f"{origins[key]}: {error}.") from error
    if "multifactor" not in fields:
        # If the version is unknown, weights imply multifactor: nobody sets them for a plugin that ignores them.
        weighted = any(key.startswith("priorityweight") for key in lines)
        fields["multifactor"] = version >= scheduling.MULTIFACTOR_BY_DEFAULT_SINCE if version else weighted
    fields["modern_backfill"] = version is None or version >= scheduling.MODERN_BACKFILL_SINCE
    if version:
        fields["ends_in_grace_count"] = version >= scheduling.GRACE_MARK_SINCE
        fields["signal_outlasts_run"] = (
            scheduling.GRACE_MARK_SINCE <= version < scheduling.GRACE_MARK_CLEARED_SINCE[: len(version)]
        )
    fields["preempt_pause_s"] = fields.pop("killwait", 30) + fields.pop("messagetimeout", 10)
    fields.setdefault("requeue_delay_s", fields.pop("cred_expire", Scheduling.requeue_delay_s))
    unmodelled += unmodelled_in("setting", lines)
    lacking = tuple(dict.fromkeys(unmodelled))
    return Site(Scheduling(**fields), version, lines, partitions, unmodelled=lacking, node_lines=tuple(node_lines))


def fields_of(key: str, value: str) -> dict[str, Any]:
    for name, field in scheduling.WEIGHTS.items():
        if key == name.lower():
            return {field: whole_number(name, value)}
    for name, field in scheduling.PERIODS.items():
        if key == name.lower():
            given_s = math.inf if value.lower() in ("infinite", "unlimited") else parse_duration(value)
            seconds = math.ceil(min(given_s, 2**31 - MINUTE) / MINUTE) * MINUTE
            return {field: seconds if field == "half_life_s" else max(60, seconds)}
    items = [item.strip() for item in value.split(",") if item.strip()]
    match key:
        case "prioritytype":
            return {"multifactor": "multifactor" in value.lower()}
        case "schedulertype":
            return {} if "backfill" in value.lower() else {"backfill": False}
        case "priorityfavorsmall":
            return {"favor_small": value.lower() in ("yes", "true", "1", "up")}
        case "selecttypeparameters":
            return {"least_loaded": "CR_LLN" in value.upper()}
        case "priorityflags":
            return {"priority_flags": tuple(flag.upper() for flag in items)}
        case "priorityweighttres":
            weights = parse_weights(value, "PriorityWeightTRES", allow_negative=True)
            return {
                "weight_tres": tuple((weight.tres, weight.value) for weight in weights if weight.tres in MODELLED_TRES)
            }
        case "killwait" | "messagetimeout":
            return {key: whole_number(key, value.removesuffix(" sec"))}
        case "authinfo":
            return {"cred_expire": int(found[1])} if (found := re.search(r"cred_expire=([0-9]{1,9})", value)) else {}
        case "preemptexempttime":
            return {"preempt_exempt_s": time_limit(value) or 0}
        case "schedulerparameters" | "preemptparameters":
            # If an option appears twice, Slurm takes the first.
            return dict(reversed([*_parameters(items)]))
    return {}


def _parameters(items: list[str]) -> Iterator[tuple[str, Any]]:
    for item in items:
        name, _, value = item.lower().partition("=")
        if name in FLAG_PARAMETERS:
            yield FLAG_PARAMETERS[name], True
        elif name == "bf_interval" and value == "-1":
            yield "backfill", False
        elif name in NUMBER_PARAMETERS and value != "-1":
            parameter = NUMBER_PARAMETERS[name]
            # Slurm keeps its default in place of a value that is out of range.
            if parameter.least <= (number := _option(name, value)) <= parameter.most:
                yield parameter.field, number * parameter.unit


def _partition(entry: Entry, where: str) -> Partition:
    # The older key sets both, whatever they say.
    names = ("Priority",) * 2 if "priority" in entry else ("PriorityTier", "PriorityJobFactor")
    try:
        max_time_s, grace_s = (
            time_limit(entry.get("maxtime", "")),
            whole_number("GraceTime", entry.get("gracetime", "0")),
        )
        tier, factor = (min(65533, whole_number(name, entry.get(name.lower(), "1"))) for name in names)
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from error
    qos = entry.get("qos", "").lower()
    weights = _billing_weights(entry.get("tresbillingweights", ""))
    mode = frozenset(entry.get("preemptmode", "").lower().split(",")) - {""}
    sharing = {entry.get(key, "").lower() for key in ("oversubscribe", "shared", "exclusive")}
    exclusive = not sharing.isdisjoint(("exclusive", "node"))
    return Partition(tier, factor, None if qos in UNSET else qos, weights, entry, max_time_s, mode, grace_s, exclusive)


def _billing_weights(text: str) -> Weights | None:
    try:
        return () if text.lower() in UNSET else parse_weights(text)
    except ValueError:
        return None


def _option(name: str, text: str) -> int:
    """Unlike a setting, an option of SchedulerParameters is always decimal."""
    if not re.fullmatch(r"\+?[0-9]{1,10}", text):
        raise ValueError(f"{name}={text} is not a whole number")
    return int(text)
