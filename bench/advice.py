"""The Slurm model on public logs: its speed, how well it fits once calibrated, and what `fallow recommend` gains.

usage: python bench/advice.py [LOGS]     LOGS is the folder of public job logs (default: ../shared/data/logs)
"""

import statistics
import sys
import tempfile
from pathlib import Path

from run import AAIC, KTH, LOGS, plain_rate, seconds, verdict

import fallow

Q4 = "aaicwl-2018Q4.csv.gz"
FITTED = ("KTH-SP2-1996.swf.gz", "RICC-2010-2.swf.gz", Q4)
SEARCHED = (KTH, "CTC-SP2.easy.swf.gz", "SDSC-BLUE.easy.swf.gz", Q4)
SPEED_RATIO, REPORT_S, FIT_PCT, MEAN, SLOWDOWN, TAIL = 0.5, 60, 25, 0.7, 0.5, 1.2


def cluster_of(log):
    return AAIC if log == Q4 else None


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
    for log in FITTED:
        fit = fallow.simulate_policy(logs / log, policy="slurm", cluster=cluster_of(log)).fit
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


def bench_gain(logs):
    print("The chosen change in the later half (mean wait, slowdown, p99): over Slurm's defaults, and over EASY.")
    ratios = []
    for log in SEARCHED:
        found = fallow.recommend_changes(
            logs / log, cluster=cluster_of(log), slurm=fallow.SlurmOptions(calibrate=False)
        )
        comparison = found.comparison
        chosen = comparison.winner or comparison.baseline
        ratios.append(
            [
                getattr(chosen.stats, name) / getattr(other.stats, name)
                for other in (comparison.baseline, comparison.textbook[0])
                for name in ("mean_wait_s", "mean_bounded_slowdown", "p99_wait_s")
            ]
        )
        name = comparison.best or f"none: {comparison.reason}"
        print(f"  {log:<24}{' '.join(f'{ratio:.2f}' for ratio in ratios[-1])}  {name}", flush=True)
        # The later half can veto a change, and one limit for that is the target's own. So show what it vetoed.
        for first in (s for s in comparison.scenarios if s.name == comparison.first_choice != comparison.best):
            changes = first.mean_wait_change_pct, first.slowdown_change_pct, first.p99_wait_change_pct
            print(
                f"  {'  first choice, vetoed':<24}{' '.join(f'{1 + pct / 100:.2f}' for pct in changes)}  {first.name}"
            )
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    met = means[0] <= MEAN and means[1] <= SLOWDOWN and max(row[2] for row in ratios) <= TAIL
    figures = " ".join(f"{mean:.2f}" for mean in means)
    print(f"  {'geometric mean':<24}{figures}  target {MEAN}, {SLOWDOWN}, no p99 over {TAIL}: {verdict(met)}")
    return met


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else LOGS
    if not (folder / Q4).exists():
        sys.exit(f"{folder} lacks the public logs. See docs/benchmarks.md.")
    sys.exit(0 if all([bench_speed(folder), bench_fit(folder), bench_gain(folder)]) else 1)
