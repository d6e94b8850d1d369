"""Ten seeded days of a university's GPU cluster. Nothing here is measured."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from fallow.model.cluster import Cluster, Node
from fallow.model.jobs.history import History
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import OUTAGE_SCHEMA, TIME, conform, shaped
from fallow.model.units import DAY, HOUR, MINUTE
from fallow.replay.policies import Policy
from fallow.replay.run import replay
from fallow.replay.scenario import build_scenario
from fallow.slurm.billing import parse_weights
from fallow.slurm.site import Partition, Site

JOBS, USERS, DAYS = 7400, 150, 10
START = datetime(2026, 3, 2, tzinfo=UTC)
_WEIGHTS = {"a100": "CPU=1,GRES/gpu=60", "h100": "CPU=1,GRES/gpu=60,GRES/gpu:h100=120"}
# Slurm's defaults for scheduling, as a site's own settings.
SITE = Site(
    lines={"clustername": "generated", "accountingstoragetres": "gres/gpu,gres/gpu:a100,gres/gpu:h100"},
    partitions={name: Partition(billing_weights=parse_weights(text)) for name, text in _WEIGHTS.items()},
)
DEPARTMENTS = (
    "computer-science", "physics", "chemistry", "neuroscience", "astronomy", "engineering",
    "biology", "mathematics", "geoscience", "economics", "linguistics", "medicine",
)  # fmt: skip
# Each partition's GPU type and number of 8-GPU nodes.
_PARTITIONS = {"a100": 28, "h100": 12}
_SIZES = {1: 0.64, 2: 0.13, 4: 0.11, 8: 0.085, 16: 0.027, 32: 0.008}
_LIMITS_S = np.array([1, 2, 4, 8, 12, 24, 48]) * HOUR
_LOADS = {"a100": 0.76, "h100": 0.9}
# Each outage's node index and day.
_OUTAGES = ((3, 1), (4, 2), (5, 2), (17, 1))


def generate_history(seed: int) -> History:
    """Generates the cluster's history. Its "recorded" start times come from a replay with the Slurm model."""
    nodes = tuple(
        Node(f"{gpu_type}-{nth + 1:02}", 96, 1024 * 1024, {gpu_type: 8}, partitions=(gpu_type,))
        for gpu_type, count in _PARTITIONS.items()
        for nth in range(count)
    )
    cluster = Cluster("generated", nodes)
    submitted = _submissions(np.random.default_rng(seed)).with_columns(
        counted=True, selected=True, never_fits=False, is_rerun=False
    )
    covers = ((int(START.timestamp()), int(START.timestamp()) + DAYS * DAY),)
    down = [(nodes[nth].name, START + timedelta(day), START + timedelta(day + 1), "DOWN") for nth, day in _OUTAGES]
    outages = shaped(pl.DataFrame(down, ["node", "start", "end", "state"], orient="row"), OUTAGE_SCHEMA)
    scope = Scope(submitted, outages, True, cluster, "gpus", covers, True, frozenset(), ())
    starts = replay(build_scenario(scope, SITE, Policy.named("slurm"))).jobs.select("job_id", "start_s")
    start = pl.col("start_s")
    jobs = submitted.join(starts, on="job_id", maintain_order="left")
    jobs = jobs.with_columns(start=(start * 1000).cast(TIME), end=((start + pl.col("run_s")) * 1000).cast(TIME))
    sources = (f"generated, seed {seed}",)
    return History(conform(jobs), outages, cluster, covers, traits=frozenset(["generated"]), sources=sources)


def _submissions(random: np.random.Generator) -> pl.DataFrame:
    user, submit = _bursts(random)
    partition_of_user = random.choice(list(_PARTITIONS), USERS, p=_shares(np.array(list(_PARTITIONS.values()))))
    department_of_user = np.resize(np.arange(len(DEPARTMENTS)), USERS)
    department_of_user[len(DEPARTMENTS) :] = random.choice(12, USERS - 12, p=_shares(1 / np.arange(1, 13)))
    partition = partition_of_user[user]
    gpus = random.choice(list(_SIZES), JOBS, p=list(_SIZES.values()))
    # A user's jobs resemble each other, which is what lets run times be predicted.
    wanted = np.exp(random.normal(8.2, 0.9, USERS)[user] + random.normal(0, 0.9, JOBS))
    caution = np.exp(random.normal(0.9, 0.6, USERS)[user] + random.normal(0, 0.7, JOBS))
    fate = random.choice(["COMPLETED", "FAILED", "CANCELLED"], JOBS, p=[0.78, 0.14, 0.08])
    reached = np.select([fate == "FAILED", fate == "CANCELLED"], [random.random(JOBS) ** 4, random.random(JOBS)], 1.0)
    for _ in range(8):
        limit = _LIMITS_S[np.minimum(np.searchsorted(_LIMITS_S, wanted * caution), len(_LIMITS_S) - 1)]
        run = np.clip(wanted * reached, 2, limit).astype(np.int64)
        for name, count in _PARTITIONS.items():
            here = partition == name
            wanted[here] *= _LOADS[name] * count * 8 * DAYS * DAY / (run[here] @ gpus[here])
    moment = ((pl.Series(submit) + int(START.timestamp())) * 1000).cast(TIME)
    jobs = {
        "job_id": np.arange(JOBS) + 100_001,
        "user": [f"user{nth + 1:03}" for nth in user],
        "account": np.array(DEPARTMENTS)[department_of_user[user]],
        "partition": partition,
        "state": np.where(run == limit, "TIMEOUT", fate),
        "submit": moment,
        "eligible": moment,
        "run_s": run,
        "time_limit_s": limit,
        "nodes": -(-gpus // 8),
        "cpus": gpus * random.choice([4, 8, 12], JOBS),
        "mem_mib": np.where((gpus == 1) & (user % 50 == 49), 750, gpus * random.choice([32, 64, 120], JOBS)) * 1024,
        "gpus": gpus,
        "gpu_type": partition,
        "required_gpu_type": partition,
    }
    return conform(pl.DataFrame(jobs))


def _bursts(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each job's user and submit second, in order. People submit several jobs at a time, mostly in working hours."""
    hour = np.arange(DAYS * 24)
    rhythm = (1 + 0.75 * np.sin((hour % 24 - 9) * np.pi / 12)) * np.where(hour // 24 % 7 < 5, 1, 0.55)
    users = np.append(np.arange(USERS), random.choice(USERS, JOBS, p=_shares(1 / np.arange(4, USERS + 4))))
    begins = (random.choice(hour, len(users), p=_shares(rhythm)) + random.random(len(users))) * HOUR
    burst = np.repeat(np.arange(len(users)), random.geometric(0.3, len(users)))[:JOBS]
    submit = np.minimum(begins[burst] + random.exponential(2 * MINUTE, JOBS), DAYS * DAY - 1).astype(np.int64)
    order = np.argsort(submit, kind="stable")
    return users[burst][order], submit[order]


def _shares(weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights / weights.sum())
