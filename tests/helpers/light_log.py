"""Seeded logs in which some series of jobs use little of their GPU, and replays that share cards."""

import random

from helpers.support import HOUR, jobstats, sacct_row

# Busy % and MiB, of cards of 80 GiB. The light ones need 1, 2 and 3 shards.
SERIES = {"tiny": (10, 1000), "small": (20, 4000), "roomy": (12, 24_000), "heavy": (98, 30_000)}
NODES = "NodeName=a[1-4] CPUs=32 RealMemory=256000 Gres=gpu:a100:4\nPartitionName=a100 Nodes=a[1-4]\n"


def row(number, name, submit=0, run=HOUR, gpus=1, cpus=1, mem=1024, use=None, **changes):
    busy, mib = use or SERIES[name]
    tres = f"cpu={cpus},gres/gpu={gpus},mem={mem}M,node={-(-gpus // 4)}"
    more = {"JobName": name, "AllocTRES": tres, "Partition": "a100", "AdminComment": jobstats([busy] * gpus, mib)}
    found = sacct_row(number, submit, 0, run, **more | changes)
    return {field: value for field, value in found.items() if field not in ("Start", "End")}


def known(users=("u1",), at=0):
    """Two runs of each series, one after another. They have ended 3 hours later."""
    runs = [(user, name) for user in users for name in SERIES for _ in range(2)]
    return [row(9000 + n, name, at + n % 8 * 900, 900, User=user) for n, (user, name) in enumerate(runs)]


def mixed(seed, count=900, load=0.95, surprises=0.02, at=0):
    chance, drawn = random.Random(seed), []
    for _ in range(count):
        name = chance.choice(list(SERIES))
        drawn.append((name, chance.randint(900, 3 * HOUR), chance.choice((1, 1, 2, 4, 8)) if name == "heavy" else 1))
    span_s = sum(run * gpus for _, run, gpus in drawn) / 16 / load
    submits = sorted(at + round(chance.uniform(0, span_s)) for _ in drawn)
    return [
        row(
            *(number, name, submit, run, gpus, chance.choice((1, 2, 4)) * gpus),
            use=(90, 60_000) if chance.random() < surprises else None,
            User=f"u{chance.randrange(3)}",
            TimelimitRaw=chance.choice((-(-run // 60), 240, 240, 600)),
        )
        for number, (submit, (name, run, gpus)) in enumerate(zip(submits, drawn, strict=True), 1)
    ]
