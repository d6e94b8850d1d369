"""Seeded logs of a contended cluster, whose record is what the Slurm model makes of them."""

import random

import fallow
from helpers.support import HOUR, T0, sacct_row, write_sacct

CLUSTER = ("--nodes", 6, "--gpus-per-node", 4)
OPTIONS = fallow.ClusterOptions(nodes=6, gpus_per_node=4)


def submissions(seed, count=1500, load=0.8, users=12):
    """Each user's jobs run about equally long, under a limit that says little."""
    chance = random.Random(seed)
    usual_s = [chance.choice((120, 600, 3000, 9000)) for _ in range(users)]
    drawn = []
    for _ in range(count):
        user = chance.randrange(users)
        drawn.append((user, round(usual_s[user] * chance.uniform(0.5, 1.5)), chance.choice((1, 1, 1, 2, 2, 4, 4, 8))))
    span_s = sum(run * gpus for _, run, gpus in drawn) / 24 / load
    submits = sorted(round(chance.uniform(0, span_s)) for _ in drawn)
    return [
        sacct_row(
            nth,
            submit,
            0,
            run,
            gpus,
            -(-gpus // 4),
            User=f"user-{user}",
            TimelimitRaw=chance.choice((4, 8)) * HOUR // 60,
        )
        for nth, (submit, (user, run, gpus)) in enumerate(zip(submits, drawn, strict=True), 1)
    ]


def scheduled(rows, path, *more_sources, files=(), starts=None):
    """Write the rows with the starts that the model gives them, or with `starts`."""
    starts = starts or model_starts(rows, path, *more_sources, files=files)
    for row in rows:
        row |= {"Start": starts[row["JobID"]], "End": starts[row["JobID"]] + row["ElapsedRaw"]}
    return write_sacct(path, rows)


def model_starts(rows, path, *more_sources, files=(), cluster=OPTIONS):
    unstarted = [{name: value for name, value in row.items() if name not in ("Start", "End")} for row in rows]
    slurm = fallow.SlurmOptions(files, calibrate=False)
    result = fallow.simulate_policy(
        [write_sacct(path, unstarted), *more_sources], policy="slurm", cluster=cluster, slurm=slurm
    )
    assert result.schedule["submit"].min() >= T0
    return {int(job): start for job, start in result.schedule.select("job_id", "start").iter_rows()}
