"""The output of scontrol and sacctmgr, rewritten with aliases. A key or column that is not named here is dropped."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from fallow.formats.cluster.submit_module import OPENER
from fallow.slurm.aliases import UNREADABLE, Aliases

Rules = Mapping[str, Callable[[str], str]]
_PAIR = re.compile(r"(?<!\S)([A-Za-z_]+)=(\S*)")

# Settings whose values are made of Slurm's own words and numbers.
_SETTINGS = """
    AccountingStorageEnforce AllowSpecResourcesUsage BurstBufferType CompleteWait DefCpuPerGPU DefMemPerCPU DefMemPerGPU
    DefMemPerNode EnforcePartLimits FairShareDampeningFactor JobDefaults JobRequeue JobSubmitPlugins KillWait
    MessageTimeout
    MaxArraySize MaxJobCount MaxMemPerCPU MaxMemPerNode MCSPlugin NodeFeaturesPlugins OverTimeLimit PreemptExemptTime
    PreemptMode PreemptParameters PreemptType PriorityCalcPeriod PriorityDecayHalfLife PriorityFavorSmall PriorityFlags
    PriorityMaxAge PrioritySiteFactorPlugin PriorityType PriorityUsageResetPeriod PriorityWeightAge PriorityWeightAssoc
    PriorityWeightFairShare PriorityWeightJobSize PriorityWeightPartition PriorityWeightQOS ResvOverRun
    SchedulerParameters SchedulerTimeSlice SchedulerType SelectType SelectTypeParameters SuspendTime TopologyPlugin
"""
_NODE = """
    Boards CoreSpecCount CoresPerSocket CPUAlloc CPUEfctv CPUs CPUTot MemSpecLimit RealMemory RestrictedCoresPerGPU
    Sockets State ThreadsPerCore TmpDisk Weight
"""
_PARTITION = """
    Default DefaultTime DefCpuPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode DisableRootJobs Exclusive ExclusiveTopo
    ExclusiveUser GraceTime Hidden JobDefaults LLN MaxCPUsPerNode MaxCPUsPerSocket MaxMemPerCPU MaxMemPerNode MaxNodes
    MaxTime MinNodes OverSubscribe OverTimeLimit PreemptMode PriorityJobFactor PriorityTier ReqResv RootOnly
    SelectTypeParameters State TotalCPUs TotalNodes
"""
_RESERVATION = "StartTime EndTime Duration NodeCnt CoreCnt Flags State MaxStartDelay"
_COLUMNS = """
    Priority GraceTime PreemptExemptTime PreemptMode Flags UsageThres UsageFactor LimitFactor MinPrioThres Share
    GrpJobs GrpJobsAccrue GrpSubmit GrpWall MaxWall MaxJobs MaxJobsPU MaxJobsPA MaxJobsAccrue MaxJobsAccruePU
    MaxJobsAccruePA MaxSubmit MaxSubmitPU MaxSubmitPA TimeStart TimeEnd Start End State UnusedWall ID Assocs
    RawShares RawUsage
"""
_TRES_COLUMNS = """
    TRES GrpTRES GrpTRESMins GrpTRESRunMins MaxTRES MaxTRESPerNode MaxTRESMins MaxTRESPU MaxTRESPA MaxTRESRunMinsPU
    MaxTRESRunMinsPA MinTRES GrpTRESRaw
"""


def anonymous_config(text: str, aliases: Aliases) -> str:
    rules = setting_rules(aliases)
    found = re.findall(r"(?m)^(\w+) *= *(.*)$", text)
    return "".join(f"{key} = {rules[key.lower()](value.strip())}\n" for key, value in found if key.lower() in rules)


def setting_rules(aliases: Aliases) -> Rules:
    """The function that anonymises each setting's value, by lower-case key."""
    # Settings whose values are free text. Only whether they are set matters.
    opaque = ("PriorityParameters", "PrioritySiteFactorParameters", "SuspendProgram")
    return _by_key(
        dict.fromkeys(_SETTINGS.split(), aliases.words),
        dict.fromkeys(opaque, partial(aliases.name, "name")),
        dict.fromkeys(("AccountingStorageTRES", "PriorityWeightTRES"), aliases.tres),
        {"ClusterName": partial(aliases.name, "cluster"), "GresTypes": aliases.gres, "Licenses": aliases.licenses},
        {"SLURM_VERSION": _version},
    )


def anonymous_nodes(text: str, aliases: Aliases) -> str:
    rules = _by_key(
        dict.fromkeys(_NODE.split(), aliases.words),
        dict.fromkeys(("AvailableFeatures", "ActiveFeatures"), aliases.features),
        dict.fromkeys(("CfgTRES", "AllocTRES"), aliases.tres),
        {"NodeName": aliases.hosts, "Gres": aliases.gres, "Partitions": partial(aliases.names, "partition")},
        {"CPUSpecList": lambda cpus: cpus if re.fullmatch("[0-9,-]*", cpus) else UNREADABLE, "Version": _version},
    )
    return _records(text, "NodeName", rules)


def anonymous_partitions(text: str, aliases: Aliases) -> str:
    rules = _by_key(
        dict.fromkeys(_PARTITION.split(), aliases.words),
        dict.fromkeys(("TRES", "TRESBillingWeights"), aliases.tres),
        dict.fromkeys(("AllowAccounts", "DenyAccounts"), partial(aliases.choice, "account")),
        dict.fromkeys(("QoS", "AllowQos", "DenyQos"), partial(aliases.choice, "qos")),
        dict.fromkeys(("PartitionName", "Alternate"), partial(aliases.name, "partition")),
        {"AllowGroups": partial(aliases.choice, "group"), "Nodes": aliases.hosts},
    )
    return _records(text, "PartitionName", rules)


def anonymous_reservations(text: str, aliases: Aliases) -> str:
    rules = _by_key(
        dict.fromkeys(_RESERVATION.split(), aliases.words),
        {
            "ReservationName": partial(aliases.name, "reservation"),
            "PartitionName": partial(aliases.name, "partition"),
            "Users": partial(aliases.choice, "user"),
            "Groups": partial(aliases.choice, "group"),
            "Accounts": partial(aliases.choice, "account"),
            "Nodes": aliases.hosts,
            "Features": aliases.features,
            "Licenses": aliases.licenses,
            "TRES": aliases.tres,
        },
    )
    return _records(text, "ReservationName", rules)


def anonymous_module(text: str, aliases: Aliases) -> str:
    def word(value: str) -> str:
        return value if re.fullmatch(r"apply|log|limit|last-two|learned|[0-9.e+-]+", value) else UNREADABLE

    words = f"{OPENER} since predictor head_start large_s short_s node_cpus node_gpus".split()
    names: Rules = {"short_nodes": aliases.hosts, "partitions": partial(aliases.names, "partition")}
    return _records(text, OPENER, _by_key(dict.fromkeys(words, word), names))


def anonymous_listing(text: str, aliases: Aliases, *, of_qos: bool = False) -> str:
    """Anonymises the output of `sacctmgr -P show`. `Name` is a QOS name if `of_qos`, else a reservation's."""
    rules = _by_key(
        dict.fromkeys(_COLUMNS.split(), aliases.words),
        dict.fromkeys(_TRES_COLUMNS.split(), aliases.tres),
        dict.fromkeys(("QOS", "Def QOS", "Preempt"), partial(aliases.choice, "qos")),
        dict.fromkeys(("Account", "ParentName", "Par Name"), partial(aliases.name, "account")),
        dict.fromkeys(("NodeName", "Nodes", "Cluster Nodes", "ClusterNodes"), aliases.hosts),
        {
            "Name": partial(aliases.name, "qos" if of_qos else "reservation"),
            "Cluster": partial(aliases.name, "cluster"),
            "User": partial(aliases.name, "user"),
            "Partition": partial(aliases.name, "partition"),
        },
    )
    header, *rows = (line.split("|") for line in text.split("\n"))
    kept = {at: rules[name.lower()] for at, name in enumerate(header) if name.lower() in rules}
    # A line with too few cells continues the free-text reason of the row above, and is dropped.
    lines = ([rule(row[at].strip()) for at, rule in kept.items()] for row in rows if len(row) >= len(header))
    return "".join("|".join(cells) + "\n" for cells in ([header[at] for at in kept], *lines)) if kept else ""


def _records(text: str, opener: str, rules: Rules) -> str:
    """Anonymises scontrol's records. A key that appears again is part of a reason or a comment, and is dropped."""
    lines = []
    for record in re.split(rf"(?m)^(?={opener}=)", text)[1:]:
        pairs: dict[str, str] = {}
        for key, value in _PAIR.findall(record):
            if key.lower() in rules and key not in pairs:
                pairs[key] = rules[key.lower()](value)
        lines.append("\n   ".join(f"{key}={value}" for key, value in pairs.items()) + "\n\n")
    return "".join(lines)


def _version(text: str) -> str:
    """The version number without any suffix, which a site's own build may have."""
    return found[0] if (found := re.match(r"[0-9]{2}\.[0-9]{1,2}(\.[0-9]+)?", text)) else ""


def _by_key(*groups: Rules) -> Rules:
    return {key.lower(): rule for group in groups for key, rule in group.items()}
