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

# Fewer trials than this are too few to estimate their variance.
_FEWEST_TRIALS = 20
# A wider interval means that the program's pace varies too much for the trials to measure a slowdown.
_WIDEST_MARGIN = 0.1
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
    guest_cpu_s: float | None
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
    """Sleeps and costs are those of the first launch, whose waiting is `wait_s`. Guests' time is of all launches."""
    records, is_adaptive = launches[0], facts.strategy == "adaptive"

    def total(name: str) -> int:
        return sum(record[name] for record in records)

    time_s, slept_s = (total("end") - total("start")) / NS, total("slept") / NS
    all_time_s = sum(record["end"] - record["start"] for launch in launches for record in launch) / NS
    open_share = total("open_time") / max(1, total("open_time") + total("closed_time")) or 1
    late_wake_pct = 100 * total("delay") / NS / time_s
    # Across nodes, the trials time only the program's own code, so late wake-ups are added.
    unseen_pct = late_wake_pct * (len({record["clock"] for record in records}) > 1)
    sums = total("trial_sum") / 1e6, total("trial_squares") / 1e6
    slowdown = _slowdown(total("trials"), *sums, open_share, unseen_pct)
    paused_share = min(1, sum(account.paused_s for account in accounts) / all_time_s)
    ran = [(None, None, account.guest) for account in accounts if account.guest]
    reclaimed = Reclaimed(
        strategy=str(facts.strategy),
        budget_pct=facts.budget_pct,
        sleeps=total("sleeps"),
        slept_s=slept_s,
        slept_pct=min(100, 100 * slept_s / wait_s) if wait_s else 0,
        guest_cpu_s=sum(account.cpu_s for account in accounts) if accounts else None,
        slowdown_pct=slowdown and slowdown[0],
        slowdown_range_pct=slowdown and slowdown[1],
        late_wake_pct=late_wake_pct,
        taken_pct=100 * sum(account.taken_s for account in accounts) / all_time_s if accounts else None,
        throttled_pct=100 * (1 - open_share * (1 - paused_share)) if is_adaptive else None,
        logs=facts.logs,
        guests=_table(ran, facts.logs).drop("line", "command").sort("rank"),
        tasks=_table(tasks, facts.logs),
    )
    return reclaimed, _notices(reclaimed, accounts, len(records))


def _slowdown(
    trials: int, total: float, squares: float, open_share: float, unseen_pct: float
) -> tuple[float, tuple[float, float]] | None:
    """The slowdown in percent, with its 95% interval. Two trials share each closed block, so they count as one."""
    if trials < _FEWEST_TRIALS:
        return None
    mean, freedom = total / trials, trials / 2 - 1
    variance = max(0, squares - total * mean) / (trials - 1)
    # Student's quantile, within 2% from four degrees of freedom on.
    margin = (1.96 + 2.4 / freedom + 3 / freedom**2) * math.sqrt(2 * variance / trials)
    pct, margin_pct = 100 * open_share * mean + unseen_pct, 100 * open_share * margin
    return (pct, (pct - margin_pct, pct + margin_pct)) if margin <= _WIDEST_MARGIN else None


def _table(results: Sequence[tuple[int | None, str | None, Result]], logs: str | None) -> pl.DataFrame:
    rows = [
        {**msgspec.structs.asdict(result), "line": line, "command": text}
        | {"log": result.log and str(Path(logs or "", result.log))}
        for line, text, result in results
    ]
    return pl.DataFrame([{name: row[name] for name in _RESULTS} for row in rows], _RESULTS)


def _notices(reclaimed: Reclaimed, accounts: list[Account], ranks: int) -> list[Notice]:
    notices = []
    if reclaimed.logs and len(accounts) < ranks:
        text = f"No guest started beside {counted(ranks - len(accounts), 'rank')}. Their nodes need this same Python."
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
