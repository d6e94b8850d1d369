"""A better #SBATCH header for a job like this one."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fallow.analysis.findings.base import KEPT_WAITING, Facts
from fallow.analysis.findings.host import BURSTS, ROOM, WORTH_SAVING
from fallow.model.units import HOUR, MINUTE, counted, format_duration, format_mib, slurm_duration

ROUND_S = ((HOUR, 10 * MINUTE), (6 * HOUR, 30 * MINUTE), (24 * HOUR, HOUR), (math.inf, 6 * HOUR))
# With these causes a job may need all its CPUs, and its memory too: for more workers, or to cache files.
NEED_THE_HOST = ("few_cpus", "few_workers", "worker_start", "storage")


@dataclass(frozen=True)
class Directive:
    """One #SBATCH option. `was` is the job's own value, if different. With no `value`, the option should be removed."""

    option: str
    value: str | None
    was: str | None = None
    reason: str | None = None


def corrected_header(run: Facts, rules: set[str], for_cause: Sequence[Directive] = ()) -> tuple[Directive, ...]:
    """The advised #SBATCH options. A failed run does not show what the work needs, so it changes little.

    `for_cause` are the lines that the cause of its stalls calls for. They replace any others for the same options.
    """
    ran_through = run["state"] in ("COMPLETED", None) or run["timed_out"]
    nodes = run["nodes"] or 1
    has_hung = bool(rules & {"never_used", "idle_memory", "idle_tail"})
    cpus = tuple(
        _cpus(
            run,
            nodes,
            may_shrink=ran_through
            and ("idle_cores" in rules or not rules & {*KEPT_WAITING, *NEED_THE_HOST, "never_used"}),
        )
    )
    header = (
        *(Directive(name, run[name]) for name in ("partition", "account") if _is_plain(run[name])),
        *_nodes_and_gpus(
            run,
            nodes,
            may_shrink=ran_through and bool(rules & {"never_used", "unused_gpus"}),
            held_more="extra_gpus" in rules,
            has_idle_nodes="idle_nodes" in rules,
        ),
        *cpus,
        *_memory(run, nodes, may_shrink=ran_through and not rules & {"starved", *NEED_THE_HOST}),
        *_time(
            run,
            may_shrink=ran_through and not run["is_running"],
            may_grow=not has_hung,
            has_fewer_cpus=any(line.was for line in cpus),
        ),
    )
    return tuple({directive.option: directive for directive in (*header, *for_cause)}.values())


def for_ranks(header: tuple[Directive, ...], ranks: int, cpus: int | None) -> tuple[Directive, ...]:
    """Sets tasks and CPUs from an MPI launch's ranks. Waiting ranks spin, so their CPU use is no guide."""
    tasks = Directive("ntasks", str(ranks), reason="as many as its MPI launch had ranks")
    each = [Directive("cpus-per-task", str(cpus // ranks))] if cpus and cpus >= ranks else []
    others = [directive for directive in header if directive.option not in ("cpus-per-task", "ntasks")]
    at = 1 + [directive.option for directive in others].index("nodes")
    return (*others[:at], tasks, *each, *others[at:])


def header_text(header: tuple[Directive, ...]) -> str:
    lines = [f"#SBATCH --{d.option}={d.value}" if d.value else f"# No --{d.option}" for d in header]
    width = max(map(len, lines), default=0)
    notes = ("; ".join(filter(None, (d.was and f"was {d.was}", d.reason))) for d in header)
    pairs = zip(lines, notes, strict=True)
    return "".join(f"{line:<{width}}  # {note}\n" if note else f"{line}\n" for line, note in pairs)


def _is_plain(name: str | None) -> bool:
    """Whether the name is safe in a script without quoting, as Slurm's names are."""
    return bool(name and re.fullmatch(r"[\w.,+-]+", name, re.ASCII))


def _nodes_and_gpus(
    run: Facts, nodes: int, *, may_shrink: bool, held_more: bool, has_idle_nodes: bool
) -> Iterator[Directive]:
    """Advice on nodes and GPUs. Each node kept gets as many GPUs as the busiest used, which only samples show."""
    had, used_nodes, most = run["gpus"] or 0, run["used_nodes"], run["most_used_gpus"]
    is_unused = may_shrink and run["unused_gpus"] >= had
    if nodes == 1 and may_shrink:
        used_nodes, most = 1, had - run["unused_gpus"]
    kept = used_nodes if may_shrink and used_nodes else nodes
    spare = f"{counted(nodes - kept, 'node')} used no GPU"
    if has_idle_nodes and kept == nodes and not had % nodes:
        kept, spare = run["step_nodes"], "unless it is to start work on the others"
    yield Directive("nodes", str(kept), str(nodes), spare) if kept < nodes else Directive("nodes", str(nodes))
    if run["shards"]:
        yield Directive("gres", f"shard:{math.ceil(run['shards'] / nodes)}")
    if run["mig_slices"] and not had:
        kind = f"{run['gpu_type']}:" if _is_plain(run["gpu_type"]) and "," not in run["gpu_type"] else ""
        yield Directive("gpus-per-node", f"{kind}{math.ceil(run['mig_slices'] / nodes)}")
    if not had:
        return
    kind = f"{run['required_gpu_type']}:" if _is_plain(run["required_gpu_type"]) else ""
    option, was = ("gpus", had) if had % nodes else ("gpus-per-node", had // nodes)
    if is_unused:
        elsewhere = ", use a partition without them" * ("cpu_nodes" in run["offers"].split())
        yield Directive(option, None, str(was), f"if it needs no GPU{elsewhere}")
    elif may_shrink and most and most * kept < had and (option, most) != ("gpus-per-node", was):
        value = most * kept if option == "gpus" else most
        yield Directive(option, f"{kind}{value}", str(was), f"{counted(run['unused_gpus'], 'GPU')} did nothing")
    elif held_more:
        asked = run["asked_gpus"] if option == "gpus" else math.ceil(run["asked_gpus"] / nodes)
        yield Directive(option, f"{kind}{asked}", str(was), "as it asked, but without --exclusive")
    else:
        yield Directive(option, f"{kind}{was}")


def _cpus(run: Facts, nodes: int, *, may_shrink: bool) -> Iterator[Directive]:
    """Advice on CPUs. It assumes one task on each node, unless a step had more."""
    # A step may have had more tasks than CPUs, with --overcommit.
    count = min(run["step_tasks"] or 1, run["cpus"] or math.inf)
    tasks = math.ceil(count / nodes)
    had, needed = run["cpus"] and math.ceil(run["cpus"] / nodes), None
    if may_shrink and run["sure_cores"] is not None:
        cores = run["sure_cores"] / (run["step_nodes"] or nodes)
        needed = math.ceil(max(math.ceil((run["gpus"] or 1) / nodes), math.ceil(BURSTS * cores)) / tasks)
    caveat, each = ("for one task on each node", had) if tasks == 1 else (None, had and max(1, had // tasks))
    if tasks > 1:
        yield Directive("ntasks", str(count))
    if needed and (not had or tasks * needed <= (1 - WORTH_SAVING) * had):
        reason = "; ".join(
            filter(None, (f"{'each' if tasks > 1 else 'it'} used {cores / tasks:.1f} on average", caveat))
        )
        yield Directive("cpus-per-task", str(needed), str(each) if each else None, reason)
    elif each:
        yield Directive("cpus-per-task", str(each), reason=caveat if each > 1 else None)


def _memory(run: Facts, nodes: int, *, may_shrink: bool) -> Iterator[Directive]:
    had, peak = run["mem_mib"] and math.ceil(run["mem_mib"] / nodes), run["node_memory_mib"]
    needed = 1024 * math.ceil(ROOM * peak / 1024) if may_shrink and peak else None
    if had and run["state"] == "OUT_OF_MEMORY":
        yield Directive("mem", _size(2 * had), _size(had), "it ran out of memory, so this is a guess")
    elif needed and (not had or needed <= (1 - WORTH_SAVING) * had):
        yield Directive(
            "mem",
            _size(needed),
            _size(had) if had else None,
            f"its peak was {'at most ' * (peak != run['host_memory_peak_mib'])}{format_mib(peak)}",
        )
    elif had:
        yield Directive("mem", _size(had))


def _time(run: Facts, *, may_shrink: bool, may_grow: bool, has_fewer_cpus: bool) -> Iterator[Directive]:
    had, run_s = run["time_limit_s"], run["run_s"]
    needed = None
    if may_shrink and run_s:
        step = next(step for below, step in ROUND_S if ROOM * run_s <= below)
        needed = step * math.ceil(ROOM * run_s / step)
    if had and run["timed_out"] and not may_grow:
        yield Directive("time", slurm_duration(had), reason="it timed out with idle GPUs, so more time may not help")
    elif had and run["timed_out"]:
        yield Directive("time", slurm_duration(2 * had), slurm_duration(had), "it timed out, so this is a guess")
    elif needed and (not had or needed <= (1 - WORTH_SAVING) * had):
        reason = f"it ran for {format_duration(run_s)}"
        yield Directive("time", slurm_duration(needed), had and slurm_duration(had), reason)
    elif had and needed and has_fewer_cpus and had < ROOM * run_s:
        # With twice its mean use, even work that came in one burst takes at most half the run's time more.
        yield Directive(
            "time", slurm_duration(needed), slurm_duration(had), "with fewer CPUs, bursts of work take longer"
        )
    elif had:
        yield Directive("time", slurm_duration(had))


def _size(mib: int) -> str:
    return f"{mib // 1024}G" if mib % 1024 == 0 else f"{mib}M"
