"""Sharing GPUs: the interference model's errors, the cost of sharing in a replay, and `pack` on simulated GPUs.

usage: python bench/sharing.py [DATA]     DATA holds logs/ and gpu-h200/ (default: ../shared/data)
"""

import csv
import statistics
import sys
from pathlib import Path

from advice import Q4
from run import AAIC, LOGS, verdict

import fallow
from fallow.sharing.interference import site_interference
from fallow.sharing.pairs import shipped_pairs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.interference import left_out_error
from helpers.simulated_sweep import Program, best_fixed_s, packed

ERROR, SLOWER, ROUNDS = 0.08, 5, 5


def bench_model(data):
    errors = {}
    for method, file in (("time-slicing", "copies_timesliced.csv"), ("mps", "copies_mps.csv")):
        pairs, model = [pair for pair in shipped_pairs() if pair.method == method], site_interference(method, ())
        errors[method] = left_out_error(pairs)
        print(f"{method}: {model}\n  mean error on a workload that was left out: {errors[method]:.3f}")
        busy = {name: pct / 100 for p in pairs for name, pct in ((p.a, p.a_busy_pct), (p.b, p.b_busy_pct))}
        with (data / "gpu-h200" / file).open() as stream:
            copies = [
                (row["workload"], int(row["copies"]), float(row["total_speed"])) for row in csv.DictReader(stream)
            ]
        totals = [sum(model.speeds([busy[name]] * count)) for name, count, _ in copies]
        for (name, count, measured), total in zip(copies, totals, strict=True):
            print(f"  {count} copies of {name}: {total:.2f} for {measured:.2f}")
        off = [(total - measured) / count for (_, count, measured), total in zip(copies, totals, strict=True)]
        print(f"  mean error in each copy's speed: {statistics.fmean(map(abs, off)):.3f}")
    print(f"Time-slicing's target {ERROR}: {verdict(errors['time-slicing'] <= ERROR)}")
    return errors["time-slicing"] <= ERROR


def bench_speed(data):
    def engine_s(share):
        slurm = fallow.SlurmOptions(calibrate=False)
        return fallow.simulate_policy(
            data / "logs" / Q4, policy="slurm", cluster=AAIC, slurm=slurm, share=share
        ).engine_s

    ratios = {}
    for name, nodes_pct in (("shards", 100), ("shards", 25), ("mps", 100), ("mig3", 10)):
        plan = fallow.SharingPlan.named(name, nodes_pct)
        ratios[plan.name] = statistics.median(engine_s(plan) / engine_s(None) for _ in range(ROUNDS))
        print(f"AAIC 2018Q4, {plan.name}: {ratios[plan.name]:.2f}× a plain replay", flush=True)
    print(f"Target {SLOWER}×: {verdict(max(ratios.values()) <= SLOWER)}")
    return max(ratios.values()) <= SLOWER


def show_pack():
    print("pack on one simulated GPU: speed-up, share of the best fixed number, and its own estimate over the truth.")
    for busy, count in ((0.05, 96), (0.1, 96), (0.1, 48), (0.25, 96), (0.98, 12)):
        programs = [Program(f"train --seed {seed}", busy) for seed in range(count)]
        outcome, in_turn_s = packed(programs), sum(program.alone_s for program in programs)
        print(
            f"  {count} commands, {busy:.0%} busy: {in_turn_s / outcome.wall_s:.2f}×, "
            f"{best_fixed_s(programs) / outcome.wall_s:.0%}, {outcome.estimated_s / in_turn_s:.2f}"
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else LOGS.parent
    met = [bench_model(folder), bench_speed(folder)]
    show_pack()
    sys.exit(not all(met))
