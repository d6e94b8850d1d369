"""What reclaiming gained and what it cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from fallow.model.notices import MAX_EXAMPLES, Notice
from fallow.model.samples.records import NS
from fallow.model.units import counted
from fallow.mpi.guests import FAILURES, Account, Result
from fallow.mpi.launch import Facts
from fallow.mpi.records import RankRecord
from fallow.mpi.slowdown import open_share, slowdown_of, total

_RESULTS = {
    "line": pl.Int64,
    "command": pl.String,
    "outcome": pl.String,
    "exit_status": pl.Int64,
    "rank": pl.Int64,
    "run_s": pl.Float64,
    "cpu_s": pl.Float64,
    "memory_limit_mib": pl.Int64,
    "log": pl.String,
}
c = pl.col


@dataclass(frozen=True)
class Reclaimed:
    """docs/output.md describes the fields."""

    strategy: str
    budget_pct: float | None
    sleeps: int
    slept_s: float
    slept_pct: float
    slept_alone_s: float | None
    guest_cpu_s: float | None
    lost_cpu_s: float | None
    net_gain_core_s: float | None
    slowdown_bound_pct: float | None
    slowdown_pct: float | None
    slowdown_range_pct: tuple[float, float] | None
    late_wake_pct: float | None
    taken_pct: float | None
    throttled_pct: float | None
    logs: str | None
    guests: pl.DataFrame
    tasks: pl.DataFrame


def reclaimed_of(
    launches: list[list[RankRecord]],
    facts: Facts,
    accounts: list[Account],
    tasks: Sequence[tuple[int, str, Result]],
    wait_s: float,
) -> tuple[Reclaimed, list[Notice]]:
    """Sleeps and costs are those of the first launch, whose waiting is `wait_s`. The gain is of all launches."""
    records, is_adaptive = launches[0], facts.strategy == "adaptive"
    time_s, slept_s = (total(records, "end") - total(records, "start")) / NS, total(records, "slept") / NS
    core_s = sum(map(_core_s, launches))
    slowdown = slowdown_of(records, accounts) if is_adaptive else None
    guest_cpu_s = sum(account.cpu_s for account in accounts)
    lost_cpu_s = sum(account.lost_s for account in accounts)
    lost_shares = [1 - 100 / (100 + slowdown_of(launch, accounts).bound_pct) for launch in launches]
    cost_s = sum(share * _core_s(launch) for share, launch in zip(lost_shares, launches, strict=True))
    paused_share = min(1, sum(account.paused_s for account in accounts) / core_s)
    ran = [(None, None, account.guest) for account in accounts if account.guest]
    reclaimed = Reclaimed(
        strategy=str(facts.strategy),
        budget_pct=facts.budget_pct,
        sleeps=total(records, "sleeps"),
        slept_s=slept_s,
        slept_pct=min(100, 100 * slept_s / wait_s) if wait_s else 0,
        slept_alone_s=total(records, "slept_alone") / NS if is_adaptive and records[0]["version"] > 1 else None,
        guest_cpu_s=guest_cpu_s if accounts else None,
        lost_cpu_s=lost_cpu_s if accounts else None,
        net_gain_core_s=guest_cpu_s - lost_cpu_s - cost_s if accounts and slowdown else None,
        slowdown_bound_pct=slowdown.bound_pct if slowdown else None,
        slowdown_pct=slowdown.pct if slowdown else None,
        slowdown_range_pct=slowdown.range_pct if slowdown else None,
        late_wake_pct=100 * total(records, "delay") / NS / time_s,
        taken_pct=100 * sum(account.taken_s for account in accounts) / core_s if accounts else None,
        throttled_pct=100 * (1 - open_share(records) * (1 - paused_share)) if is_adaptive else None,
        logs=facts.logs,
        guests=_table(ran, facts.logs).drop("line", "command").sort("rank"),
        tasks=_table(tasks, facts.logs),
    )
    return reclaimed, _notices(reclaimed, accounts, len(records))


def _core_s(records: list[RankRecord]) -> float:
    return sum((record["end"] - record["start"]) * record["cores"] for record in records) / NS


def _table(results: Sequence[tuple[int | None, str | None, Result]], logs: str | None) -> pl.DataFrame:
    rows = [
        {**msgspec.structs.asdict(result), "line": line, "command": text}
        | {"log": result.log and str(Path(logs or "", result.log))}
        for line, text, result in results
    ]
    return pl.DataFrame([{name: row[name] for name in _RESULTS} for row in rows], _RESULTS)


def _notices(reclaimed: Reclaimed, accounts: list[Account], ranks: int) -> list[Notice]:
    notices = []
    if reclaimed.logs and (unkept := ranks - sum(not account.slot for account in accounts)) > 0:
        text = f"No guest started beside {counted(unkept, 'rank')}. Their nodes need this same Python."
        notices.append(Notice("warning", text))
    if problems := sorted({account.problem for account in accounts if account.problem}):
        notices.append(Notice("warning", "Some guests could not be run.", tuple(problems[:MAX_EXAMPLES])))
    for noun, table in (("guest", reclaimed.guests), ("task", reclaimed.tasks)):
        failed = table.filter(c("outcome").is_in([*FAILURES, "crowded_out"]))
        if failed.height:
            examples = tuple(map(_failure, failed.head(MAX_EXAMPLES).to_dicts()))
            notices.append(Notice("warning", f"{counted(failed.height, noun)} failed or had to be ended.", examples))
    if reclaimed.slowdown_range_pct and reclaimed.slowdown_range_pct[0] > (reclaimed.budget_pct or math.inf):
        notices.append(Notice("warning", "The program was slowed by more than the budget. Try a lighter guest."))
    return notices


def _failure(row: dict[str, object]) -> str:
    status = row["exit_status"]
    reasons = {
        "out_of_memory": f"used more than {row['memory_limit_mib']} MiB",
        "too_many_processes": "started too many processes",
        "crowded_out": "the job needed the memory",
        "failed": f"signal {-status}" if isinstance(status, int) and status < 0 else f"exit status {status}",
    }
    return f"{reasons[str(row['outcome'])]}, see {row['log']}"
