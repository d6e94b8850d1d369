"""The Slurm model on public logs: its speed, how well it fits once calibrated, and what `fallow recommend` gains.

usage: python bench/advice.py [LOGS]     LOGS is the folder of public job logs (default: ../shared/data/logs)
"""

import statistics
import sys
import tempfile
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from run import AAIC, KTH, LOGS, plain_rate, seconds, verdict

import fallow

Q4 = "aaicwl-2018Q4.csv.gz"
FITTED = ("KTH-SP2-1996.swf.gz", "RICC-2010-2.swf.gz", Q4)
TUNED_ON = (KTH, "CTC-SP2.easy.swf.gz", "SDSC-BLUE.easy.swf.gz", Q4)
UNSEEN = ("aaicwl-2018Q2.csv.gz", "aaicwl-2018Q3.csv.gz", "RICC-2010-2.swf.gz")
PEGASUS, PEGASUS_NODES = "pegasus-2019-2020.csv.gz", fallow.ClusterOptions(nodes=164, cpus_per_node=40)
QUARTERS = [datetime(2019 + month // 12, month % 12 + 1, 1, tzinfo=UTC) for month in range(3, 22, 3)]
SPEED_RATIO, REPORT_S, FIT_PCT, MEAN, SLOWDOWN, TAIL = 0.5, 60, 25, 0.7, 0.5, 1.2


def cluster_of(log):
    return AAIC if log.startswith("aaic") else None


def quarters():
    """Each quarter of Pegasus: its label, the log's name, and the options."""
    for since, until in pairwise(QUARTERS):
        options = {"cluster": PEGASUS_NODES, "where": fallow.Filter(since, until)}
        yield f"Pegasus {since.year} Q{since.month // 3 + 1}", PEGASUS, options


def bench_speed(logs):
    ratios = []
    for _ in range(7):
        result = fallow.simulate_policy(logs / Q4, policy="slurm", cluster=AAIC)
        rate = result.stats.jobs / result.engine_s
        ratios.append((rate / plain_rate(logs), rate))
    ratio, rate = statistics.median_low(ratios)
    print(
        f"AAIC 2018Q4: {rate:,.0f} jobs/s, {ratio:.1f}× the yardstick  "
        f"target {SPEED_RATIO}×: {verdict(ratio >= SPEED_RATIO)}"
    )
    with tempfile.TemporaryDirectory() as folder:
        took = seconds(
            lambda: fallow.write_report(fallow.study_cluster(logs / Q4, cluster=AAIC), Path(folder, "r.html"))
        )
    print(f"  its report takes {took:.0f} s  target {REPORT_S} s: {verdict(took <= REPORT_S)}", flush=True)
    return ratio >= SPEED_RATIO and took <= REPORT_S


def bench_fit(logs):
    print("Calibrated, replayed over recorded, in the later half.")
    results = []
    for log, source, options in [*((log, log, {"cluster": cluster_of(log)}) for log in FITTED), *quarters()]:
        fit = fallow.simulate_policy(logs / source, policy="slurm", **options).fit
        mean, tail = (
            getattr(fit.replayed, name) / getattr(fit.recorded, name) for name in ("mean_wait_s", "p95_wait_s")
        )
        results.append(abs(mean - 1) * 100 <= FIT_PCT)
        print(
            f"  {log:<24}mean {mean:.2f}, p95 {tail:.2f}, median {fit.replayed.median_wait_s:,.0f} s for "
            f"{fit.recorded.median_wait_s:,.0f}, daily use off by {fit.daily_use_error_pct:.1f}: {fit.grade}; "
            f"earlier mean {fit.earlier_mean_wait_ratio:.2f}  target {FIT_PCT}%: {verdict(results[-1])}",
            flush=True,
        )
    return all(results)


def gains(label, source, **options):
    """With the options that a user would give. A log that gets no advice counts as no gain."""
    result = fallow.recommend_changes(source, **options)
    comparison, is_cut_short = result.comparison, any("budget ran out" in notice.text for notice in result.notices)
    best, baseline = comparison.winner, comparison.baseline
    ratios = [1 + best.claimed_change_pct / 100 if best else 1]
    ratios += [
        getattr((best or baseline).stats, name) / (getattr(baseline.stats, name) or 1) if best else 1
        for name in ("mean_bounded_slowdown", "p99_wait_s")
    ]
    name = (comparison.best or f"none: {comparison.reason}") + " (the time budget ran out)" * is_cut_short
    grade = comparison.fit.grade if comparison.fit else "unknown"
    print(f"  {label:<32}{' '.join(f'{ratio:.2f}' for ratio in ratios)}  {grade} fit  {name}", flush=True)
    # The later half can veto a change, and one limit for that is the target's own. So show what it vetoed.
    others = [s for s in comparison.scenarios if s.name == comparison.first_choice != comparison.best]
    for other in [*others, *comparison.policy_changes[:1]]:
        changes = other.claimed_change_pct, other.slowdown_change_pct, other.p99_wait_change_pct
        what = "change of policy" if other.policy else f"first choice ({other.refused or 'noise'})"
        print(f"    {what:<30}{' '.join(f'{1 + pct / 100:.2f}' for pct in changes)}  {other.name}", flush=True)
    return ratios


def summed_up(ratios):
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    print(f"  {'geometric mean':<32}{' '.join(f'{mean:.2f}' for mean in means)}", flush=True)
    return means


def bench_tuned(logs):
    print("The chosen change in the later half (mean wait, slowdown, p99), on the logs that the search was tuned on.")
    ratios = [gains(log, logs / log, cluster=cluster_of(log)) for log in TUNED_ON]
    means = summed_up(ratios)
    met = means[0] <= MEAN and means[1] <= SLOWDOWN and max(row[2] for row in ratios) <= TAIL
    print(f"  target {MEAN}, {SLOWDOWN}, no p99 over {TAIL}: {verdict(met)}")
    return met


def bench_unseen(logs):
    print("The same on logs that the search was not tuned on. There is no target.")
    ratios = [gains(log, logs / log, cluster=cluster_of(log)) for log in UNSEEN]
    ratios += [gains(label, logs / log, **options) for label, log, options in quarters()]
    summed_up(ratios)
    return True


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else LOGS
    if not (folder / Q4).exists():
        sys.exit(f"{folder} lacks the public logs. See docs/benchmarks.md.")
    sys.exit(0 if all([bench_speed(folder), bench_fit(folder), bench_tuned(folder), bench_unseen(folder)]) else 1)
