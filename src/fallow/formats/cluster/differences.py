"""How two configurations of a site differ, and which of the differences the Slurm model cannot replay.

Only the keys that are listed here count as modelled, so that an edit to any other is named.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from fallow.formats.cluster.sacctmgr import MODELLED_COLUMNS, listed_by_name
from fallow.formats.cluster.slurm_conf import time_limit
from fallow.formats.cluster.slurm_settings import fields_of
from fallow.model.cluster import Cluster
from fallow.slurm import edits
from fallow.slurm.edits import Edit
from fallow.slurm.hostlist import expand_hosts, fold_hosts
from fallow.slurm.scheduling import FLAG_PARAMETERS, NUMBER_PARAMETERS, PERIODS, WEIGHTS
from fallow.slurm.site import UNSET, WHOLE_FILE_KEYS, Site

_SETTINGS = {
    *map(str.lower, (*WEIGHTS, *PERIODS)),
    *"""prioritytype priorityfavorsmall priorityweighttres schedulertype preempttype preemptmode preemptexempttime
    jobrequeue killwait messagetimeout accountingstorageenforce""".split(),
}
_PARAMETERS = "|".join((*NUMBER_PARAMETERS, *FLAG_PARAMETERS))
# In these lists, the items that are modelled.
_ITEMS = {
    "schedulerparameters": rf"({_PARAMETERS})(=.*)?",
    "preemptparameters": rf"({_PARAMETERS})(=.*)?",
    "selecttypeparameters": "cr_lln",
    "priorityflags": "accrue_always|small_relative_to_time|no_normal_(all|assoc|part|qos|tres)",
    "flags": "noreserve|overpartqos|nodecay|partitiontimelimit",
}
_OF_PARTITIONS = set(
    """nodes maxtime priority prioritytier priorityjobfactor qos preemptmode gracetime allowaccounts denyaccounts
    allowqos denyqos""".split()
)
_OF_NODES = set(
    """nodename cpus procs boards sockets socketsperboard corespersocket threadspercore corespeccount cpuspeclist
    realmemory memspeclimit gres feature features weight""".split()
)
# What scontrol lists of a partition, and slurm.conf leaves out.
_TOTALS, _DEFAULTS = ("totalcpus", "totalnodes", "tres"), ("no", "all", "unlimited", "0", "1", "up", "off")
_ANY_NODE = ("allocnodes", "ALL")
_OPTIONS = {"share": "FairShare", "defqos": "DefaultQOS", "parentname": "Parent"}
_CLEARED = {"preempt": "", "preemptmode": "cluster", "flags": "-1", "usagefactor": "1"}
Values = Mapping[str, str]
# An edit, if Fallow can write it, and what the model lacks of it.
Found = Iterator[tuple[Edit | None, str | None]]


def differences(
    old: tuple[Site, Cluster], new: tuple[Site, Cluster], spelled: Values
) -> tuple[tuple[Edit, ...], tuple[str, ...]]:
    """The edits, and the names of those that are not modelled. `spelled` has keys as the site writes them."""
    found = [
        *_settings(old[0], new[0], spelled),
        *((edit, None) for edit in edits.node_edits(old[1], new[1])),
        *_other_node_keys(old[0], new[0], spelled),
        *((edit, None) for edit in edits.partition_nodes_edits(old[0], old[1], new[1]) if "set Nodes" in edit.do),
        *_partitions(old[0], new[0], spelled),
        *_listings(old[0], new[0], spelled),
    ]
    ignored = [name for _, name in found if name]
    lacking = (own.text for own in new[0].unmodelled if own not in old[0].unmodelled)
    ignored += [text for text in lacking if not any(_key_of(text) in name.lower() for name in ignored)]
    return tuple(edit for edit, _ in found if edit), tuple(dict.fromkeys(ignored))


def _key_of(text: str) -> str:
    return re.split("[= ]", text.removeprefix("the limit "))[0].lower()


def _items(value: str) -> set[str]:
    return {item.strip().lower() for item in value.split(",")} - set(UNSET)


def _is_same(key: str, old: str, new: str) -> bool:
    """scontrol spells lists and times in its own way."""
    with suppress(ValueError):
        if re.search("time$|wall$|age$|life$|period$", key) and time_limit(old) == time_limit(new):
            return True
    return _items(old) == _items(new)


def _changed(old: Values, new: Values) -> Iterator[tuple[str, str, str]]:
    for key in {**old, **new}:
        # scontrol adds units that slurm.conf does not take.
        was, now = (re.sub(r" (sec|min|usec)$", "", values.get(key, "")) for values in (old, new))
        if not _is_same(key, was, now):
            yield key, was, now


def _lacking(name: str, key: str, old: str, new: str, *, is_modelled: bool) -> str | None:
    if key in _ITEMS:
        items = sorted(item for item in _items(old) ^ _items(new) if not re.fullmatch(_ITEMS[key], item))
        return f"{name}: {', '.join(items)}" if items else None
    return None if is_modelled else f"{name}={new}" if new else f"removing {name}"


def _settings(old: Site, new: Site, spelled: Values) -> Found:
    for key, was, now in _changed(old.lines, new.lines):
        if old.is_from_scontrol and key in WHOLE_FILE_KEYS and not was:
            continue
        # scontrol also lists the defaults, which slurm.conf leaves out.
        if old.is_from_scontrol and not now:
            values = fields_of(key, was).items()
            keeps_preempting = not key.startswith("preempt") or old.preempts_by == new.preempts_by
            if keeps_preempting and all(getattr(new.scheduling, name, value) == value for name, value in values):
                continue
        name = spelled.get(key, key)
        yield edits.set_setting(name, was, now), _lacking(name, key, was, now, is_modelled=key in _SETTINGS)


def _other_node_keys(old: Site, new: Site, spelled: Values) -> Found:
    def by_host(site: Site) -> dict[str, Values]:
        default, found = dict[str, str](), dict[str, Values]()
        for entry in site.node_lines:
            own = {key: value for key, value in entry.items() if key not in _OF_NODES}
            if entry["nodename"].upper() == "DEFAULT":
                default |= own
            else:
                found |= dict.fromkeys(expand_hosts(entry["nodename"]), default | own)
        return found

    before, after, hosts = by_host(old), by_host(new), dict[tuple[str, str, str], list[str]]()
    for host in before.keys() & after.keys():
        for change in _changed(before[host], after[host]):
            hosts.setdefault(change, []).append(host)
    for (key, was, now), names in sorted(hosts.items()):
        record, name = f"NodeName={fold_hosts(names)}", spelled.get(key, key)
        yield (
            edits.set_in_record(record, name, was, now),
            f"{record}: {_lacking(name, key, was, now, is_modelled=False)}",
        )


def _partitions(old: Site, new: Site, spelled: Values) -> Found:
    for name in {**old.partitions, **new.partitions}:
        record = f"PartitionName={name}"
        before, after = (
            {key: value for key, value in site.partitions[name].lines.items() if key != "partitionname"}
            if name in site.partitions
            else None
            for site in (old, new)
        )
        if after is None:
            yield edits.remove_record(record), None
            continue
        if before is None:
            own = {key: value for key, value in after.items() if key not in _TOTALS and (key, value) != _ANY_NODE}
            yield edits.add_record(record, {spelled.get(key, key): value for key, value in own.items()}), None
        is_listed = "totalcpus" in (before or ())
        for key, was, now in _changed(before or {}, after):
            is_default = is_listed and not now and (key in _TOTALS or was.lower() in _DEFAULTS)
            if key != "nodes" and not is_default:
                word = spelled.get(key, key)
                lacking = _lacking(word, key, was, now, is_modelled=key in _OF_PARTITIONS)
                edit = None if before is None else edits.set_in_record(record, word, was, now)
                yield edit, lacking and f"{record}: {lacking}"


def _listings(old: Site, new: Site, spelled: Values) -> Found:
    before, of_partitions = listed_by_name(old), {partition.qos for partition in new.partitions.values()}
    for name, row in listed_by_name(new).items():
        if len(name) == 1:
            entity, where, label = "qos", {"name": name[0]}, f"QOS {name[0]}"
        elif name[1]:
            entity, where, label = "user", {"name": name[1], "account": name[0]}, f"user {name[1]} in {name[0]}"
        else:
            entity, where, label = "account", {"name": name[0]}, f"account {name[0]}"
        if name not in before:
            unused = None if entity == "qos" and name[0] in of_partitions else f"the new {label}, which no job has"
            yield (edits.add_qos(name[0]) if entity == "qos" else None), unused
            if entity != "qos":
                continue
        for key, was, now in _changed(before.get(name, {"name": name[0]}), row):
            word = _OPTIONS.get(key) or spelled.get(key, key)
            lacking = _lacking(word, key, was, now, is_modelled=key in MODELLED_COLUMNS or key == "parentname")
            do, undo = (f"{word}={_value(key, *pair)}" for pair in ((was, now), (now, was)))
            yield edits.modify(entity, where, do, undo), lacking and f"{label}: {lacking}"


def _value(key: str, old: str, new: str) -> str:
    """The value as sacctmgr takes it. A limit stays until it is set to -1."""
    if "tres" in key:
        gone = {item.partition("=")[0] for item in _items(old)} - {item.partition("=")[0] for item in _items(new)}
        return ",".join(filter(None, [new, *(f"{name}=-1" for name in sorted(gone))]))
    return new or _CLEARED.get(key, "-1")
