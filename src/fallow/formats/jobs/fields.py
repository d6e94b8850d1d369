"""Which column of a table supplies which field."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fallow.formats.jobs.slurm_database import GPU_TRES
from fallow.model.errors import InputError
from fallow.model.jobs.history import Trait
from fallow.model.jobs.table import SCHEMA
from fallow.slurm import sacct

# Each field's usual column names, best first, without case or punctuation. The field's own name always counts.
# Besides the job table's columns there are fields that say the same in another unit or notation.
_NAMES = {
    "job_id": "jobid job id jobnumber jobno slurmjobid idjob",
    "job_id_raw": "rawjobid",
    "cluster": "clustername",
    "user": "username owner login userid uid iduser",
    "account": "accountname project projectid department group groupname",
    "partition": "partitionname queue queuename",
    "qos": "",
    "name": "jobname",
    "state": "jobstate status jobstatus",
    "exit_code": "",
    "submit": "submittime timesubmit submitted submittedat submittedtime submissiontime submitdate submitts qtime",
    "eligible": "eligibletime timeeligible",
    "start": "starttime timestart started startedat startdate startts",
    "end": "endtime timeend ended endedat enddate endts finish finished finishtime finishedat completiontime",
    "wait_s": "wait waittime waittimes waitseconds queuetime queuewait",
    "run_s": "elapsedraw elapsed elapseds elapsedtime elapsedseconds runtime runtimes runtimeseconds run duration "
    "durations durationseconds wallclockused walltimeused walltime",
    "run_min": "runtimemin runtimeminutes elapsedmin elapsedminutes durationmin durationminutes",
    "run_h": "runtimeh runtimehours elapsedh elapsedhours durationh durationhours",
    "suspended_s": "suspended timesuspended",
    "time_limit_s": "timelimitseconds limits walltimereq wallclockreq",
    "time_limit_min": "timelimitraw timelimitminutes limitmin",
    "time_limit_h": "timelimithours limith",
    "time_limit": "limit requestedtime reqtime timereq requestedwalltime reqwalltime walltimelimit",
    "nodes": "nnodes allocnodes nodesalloc numnodes nodecount nodenum nodesreq",
    "req_nodes": "",
    "cpus": "alloccpus ncpus numcpus cpusalloc cpucount cpunum cores ncores numcores processors procs nprocs "
    "cpusreq processorsreq",
    "req_cpus": "",
    "gpus": "ngpus numgpus gpucount gpunum numgpu allocgpus gpusalloc gpusreq reqgpus gpu",
    "gpus_per_node": "",
    "gpu_type": "gpumodel",
    "mem_mib": "memmb memorymib memorymb mem memory memreq",
    "mem_gib": "memgb memorygib memorygb",
    "req_mem": "",
    "alloc_tres": "tresalloc tresallocstr",
    "req_tres": "tresreq tresreqstr",
    "alloc_gres": "",
    "req_gres": "gres",
    "node_list": "hostlist",
    "reservation": "",
    "priority": "",
    "cpu_time_s": "totalcpu",
    "constraints": "",
    "exclusive": "",
    "submit_line": "",
    "admin_comment": "",
    "tres_usage": "tresusageintot",
    "max_rss": "",
    "tasks": "ntasks",
}
TIME_FIELDS = ("submit", "eligible", "start", "end")
_OWN_EXPORT = {"jobid", "jobidraw", "runs", "timelimits", "requiredgputype", "sibling"}


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


_SPELLINGS = {name: [plain(name), *others.split()] for name, others in _NAMES.items()}
KNOWN_NAMES = frozenset(spelling for spellings in _SPELLINGS.values() for spelling in spellings) | sacct.WIDTHS.keys()


@dataclass(frozen=True)
class Dialect:
    """How to read a table. `positions` gives each field's column, and the rest says how to interpret the values."""

    positions: Mapping[str, int] = field(default_factory=dict)
    from_slurm: bool = False
    from_fallow: bool = False
    from_database: bool = False
    states: Mapping[str, str] = field(default_factory=dict)
    whole_nodes_from: int | None = None
    tasks_share_ids: bool = False
    traits: frozenset[Trait] = frozenset()


@dataclass(frozen=True)
class _Published:
    """A public log's layout, recognised by having all the columns in `signature`."""

    signature: str
    columns: Mapping[str, str]
    dialect: Dialect


_PUBLISHED = (
    # The job table of Slurm's database.
    _Published(
        "idjob timesubmit tresalloc",
        {"array_id": "idarrayjob", "task": "idarraytask", "req_mem": "memreq", "time_limit_min": "timelimit"},
        Dialect(from_database=True),
    ),
    # AIST's AI Cloud.
    _Published(
        "nodes gpus walltimereq termcode timesubmit",
        {"gpus_per_node": "gpus", "state": "termcode"},
        Dialect(
            states={"0": "COMPLETED", "1": "FAILED", "2": "TIMEOUT", "3": "CANCELLED", "4": "CANCELLED"},
            whole_nodes_from=2,
        ),
    ),
    # Microsoft's Philly as the Lumos project publishes it. The unnamed first column numbers the jobs. Its waits equal
    # those of a first-come, first-served replay on 2,490 GPUs for every job, so they are no record.
    _Published("runtime waittime submittime gpunum", {"job_id": ""}, Dialect(traits=frozenset(["simulated_waits"]))),
    # NREL's Eagle gave each job whole nodes, and lists an array's tasks under one id.
    _Published("wallclockreq nodesreq processorsreq gpusreq", {}, Dialect(whole_nodes_from=1, tasks_share_ids=True)),
)


def choose_dialect(header: Sequence[str], mapping: Mapping[str, str], source: str) -> Dialect:
    names = [plain(name) for name in header]
    published = next((layout for layout in _PUBLISHED if set(layout.signature.split()) <= set(names)), None)
    from_fallow = set(names) >= _OWN_EXPORT
    chosen = dict(published.columns) if published else {name: plain(name) for name in SCHEMA if from_fallow}
    positions = {name: names.index(column) for name, column in chosen.items() if column in names}
    for name, column in mapping.items():
        if name == GPU_TRES and published and published.dialect.from_database:
            continue
        if name not in _NAMES:
            raise InputError(f"--map: unknown field {name!r}. The fields are {', '.join(_NAMES)}.")
        if plain(column) not in names:
            raise InputError(f"{source}: --map names the column {column!r}, but the columns are {', '.join(header)}.")
        position = header.index(column) if column in header else names.index(plain(column))
        positions = {other: at for other, at in positions.items() if at != position or other in mapping}
        positions[name] = position
    free = [(at, name) for at, name in enumerate(names) if at not in positions.values()]
    stated = {_quantity(name) for name in positions}
    for name, spellings in _SPELLINGS.items():
        found = [at for spelling in spellings for at, known in free if known == spelling]
        if found and _quantity(name) not in stated:
            positions[name] = found[0]
    if "walltime" in names and positions.get("run_s") != names.index("walltime") and "time_limit" not in stated:
        # If another column has the run time, "walltime" is the requested limit.
        positions.setdefault("time_limit", names.index("walltime"))
    named = [name.strip().lower() for name in header if name.strip()]
    from_slurm = sum(plain(name) in sacct.WIDTHS and "_" not in name for name in named) >= 0.7 * len(named)
    if published:
        return replace(published.dialect, positions=positions)
    return Dialect(positions, from_slurm=from_slurm or "job_id_raw" in positions, from_fallow=from_fallow)


def _quantity(name: str) -> str:
    """What a field measures, whatever its unit."""
    return re.sub(r"_(s|min|h|mib|gib|per_node)$", "", name)
