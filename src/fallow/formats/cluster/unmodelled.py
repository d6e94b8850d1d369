"""The settings that bear on capacity or scheduling, but that the Slurm model lacks.

Settings that only decide what may be submitted, or its defaults, are not among them: the log has their outcome.
"""

import re
from collections.abc import Iterator, Mapping

from fallow.formats.cluster.slurm_conf import Entry
from fallow.slurm.scheduling import FLAG_PARAMETERS, MODELLED_TRES, NUMBER_PARAMETERS
from fallow.slurm.site import UNSET, Unmodelled

# Each setting, with the values at which it has no effect.
_INERT = {
    "PreemptType": "preempt/(none|qos|partition_prio)",
    "PriorityUsageResetPeriod": "",
    "PrioritySiteFactorPlugin": "site_factor/none",
    "OverTimeLimit": "0|0 min",
    "CompleteWait": "0|0 sec",
    "TopologyPlugin": "topology/(none|default|flat)",
    "JobSubmitPlugins": "",
    "SelectType": "select/cons_t?res",
    "MCSPlugin": "mcs/none",
    "BurstBufferType": "",
    "NodeFeaturesPlugins": "",
    "AllowSpecResourcesUsage": "no|0|false",
}
# Their values are the site's own words, which an anonymised report must not hold.
_PRIVATE = ("Licenses", "SuspendProgram")
_INERT_IN_PARTITIONS = {
    "OverSubscribe": "no|exclusive|(force|yes):1",
    "Shared": "no|exclusive|(force|yes):1",
    "Exclusive": "no|node",
    "ExclusiveUser": "no|0|false",
    "ExclusiveTopo": "no|0|false",
    "MaxCPUsPerNode": "unlimited|infinite",
    "MaxCPUsPerSocket": "unlimited|infinite",
    "LLN": "no|0|false",
    "OverTimeLimit": "0",
    "ReqResv": "no|0|false",
    "SelectTypeParameters": "",
    "State": "up",
}
_IN_LISTS = {
    "PriorityFlags": "depth_oblivious|no_fair_tree|incr_only",
    "PreemptParameters": "reclaim_licenses|suspend_.*",
    "SelectTypeParameters": "cr_socket(_memory)?|cr_one_task_per_core|cr_pack_nodes",
}
# Options of SchedulerParameters that decide no start. The first ones matter only for slow or interrupted cycles, and a
# modelled cycle takes no time. Any other option is named, so that one from a newer Slurm is not passed over.
_INERT_OPTIONS = """
    bf_continue bf_max_time bf_yield_interval bf_yield_sleep bf_yield_rpc_cnt build_queue_timeout max_sched_time
    allow_zero_lic disable_job_shrink disable_user_top enable_user_top disable_hetjob_steps enable_hetjob_steps
    ignore_constraint_validation ignore_prefer_validation ignore_numa kill_invalid_depend max_depend_depth
    max_array_tasks max_script_size max_submit_line_size no_backup_scheduling no_env_cache nohold_on_prolog_fail
    requeue_setup_env_fail salloc_wait_nodes sbatch_wait_nodes step_retry_count step_retry_time
""".split()


# Settings that bear only on jobs with a trait, by the start of their names. See replay/calibration/omissions.py.
_TRAITS = {
    "TopologyPlugin": "several nodes",
    "OverTimeLimit": "past the limit",
    "SchedulerParameters=bf_hetjob": "heterogeneous",
    "SchedulerParameters=correspond_after": "array",
    "SchedulerParameters=bf_one_resv_per_job": "several partitions",
    "SchedulerParameters=bf_allow_magnetic_slot": "reservation",
    "SchedulerParameters=max_switch_wait": "several nodes",
    "SelectTypeParameters=CR_PACK_NODES": "several nodes",
    "NodeFeaturesPlugins": "constraint",
}
_TRES = {
    "Licenses": "license/",
    "SchedulerParameters=bf_licenses": "license/",
    "PreemptParameters=reclaim_licenses": "license/",
    "BurstBufferType": "bb/",
    "SchedulerParameters=bb_": "bb/",
}


def unmodelled_in(kind: str, entry: Entry) -> Iterator[Unmodelled]:
    """Names what the model lacks of one record, or of all of a site's settings."""
    if kind == "setting":
        yield from map(_with_its_jobs, _settings(entry))
        weighted = (item.partition("=")[0].strip().lower() for item in entry.get("priorityweighttres", "").split(","))
        for name in (name for name in weighted if name and name not in MODELLED_TRES):
            yield Unmodelled(f"PriorityWeightTRES for {name}", "tres", name)
        for name in sorted(
            {item.strip() for item in entry.get("grestypes", "").lower().split(",")} - {"", "gpu", "shard"}
        ):
            yield Unmodelled("GresTypes other than gpu and shard", "tres", f"gres/{name}")
    elif kind == "partitionname":
        for line in _active(entry, _INERT_IN_PARTITIONS):
            yield Unmodelled(f"{line} in a partition", "partition", entry[kind])
    elif kind == "downnodes":
        yield Unmodelled("DownNodes")
    elif kind == "nodename":
        if entry.get("restrictedcorespergpu", "0") != "0":
            yield Unmodelled("RestrictedCoresPerGPU")
        # In scontrol's listing a state is that of the moment, and down time comes from the events.
        if "cputot" not in entry and re.search("(?i)down|drain|fail", entry.get("state", "")):
            yield Unmodelled("State of nodes that slurm.conf marks as down")


def _with_its_jobs(text: str) -> Unmodelled:
    for start, name in (_TRAITS | _TRES).items():
        if text.lower().startswith(start.lower()):
            return Unmodelled(text, "trait" if start in _TRAITS else "tres", name)
    return Unmodelled(text)


def _settings(lines: Entry) -> Iterator[str]:
    def items(name: str) -> list[str]:
        return [item.strip() for item in lines.get(name.lower(), "").split(",") if item.strip()]

    known = {*FLAG_PARAMETERS, *NUMBER_PARAMETERS, *_INERT_OPTIONS}
    for item in items("SchedulerParameters"):
        name, _, value = item.lower().partition("=")
        if name not in known or (value == "-1" and name != "bf_interval"):
            yield f"SchedulerParameters={item}"
    for name, pattern in _IN_LISTS.items():
        yield from (f"{name}={item}" for item in items(name) if re.fullmatch(pattern, item.lower()))
    if re.search(r"(?i)\bcr_(cpu|core|socket)\b", lines.get("selecttypeparameters", "")):
        yield "SelectTypeParameters that leave memory unscheduled"
    yield from _active(lines, _INERT)
    yield from (name for name in _PRIVATE if lines.get(name.lower()))


def _active(entry: Entry, inert: Mapping[str, str]) -> Iterator[str]:
    for name, pattern in inert.items():
        value = entry.get(name.lower(), "")
        if value.lower() not in UNSET and not re.fullmatch(pattern, value.lower()):
            yield f"{name}={value}"
