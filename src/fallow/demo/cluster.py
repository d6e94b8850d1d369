"""Ten seeded days of a university's GPU cluster. Nothing here is measured."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from fallow.formats.collection import CONFIG, PARTITIONS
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
# Each user's programs, with their shares of the bursts. The last takes several GPUs.
_PROGRAMS = {"sweep": 0.46, "analysis": 0.32, "train": 0.22}
_SIZES = {2: 0.36, 4: 0.31, 8: 0.24, 16: 0.07, 32: 0.02}
# As in the published study, this share of the jobs use under half of their time limit.
_FAR_OFF = 0.8
_LIMITS_S = np.array([1, 2, 3, 4, 6, 8, 12, 18, 24, 36, 48]) * HOUR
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


def slurm_listings() -> dict[str, str]:
    """`SITE`, as the files of a collection."""
    return {
        CONFIG: "".join(f"{key} = {value}\n" for key, value in SITE.lines.items()),
        PARTITIONS: "".join(f"PartitionName={name} TRESBillingWeights={text}\n" for name, text in _WEIGHTS.items()),
    }


def _submissions(random: np.random.Generator) -> pl.DataFrame:
    user, submit, burst = _bursts(random)
    partition_of_user = dealt(np.bincount(user), np.array(list(_PARTITIONS.values())))
    department_of_user = np.resize(np.arange(len(DEPARTMENTS)), USERS)
    department_of_user[len(DEPARTMENTS) :] = random.choice(12, USERS - 12, p=_shares(1 / np.arange(1, 13)))
    partition = np.array(list(_PARTITIONS))[partition_of_user[user]]
    which = random.choice(len(_PROGRAMS), burst.max() + 1, p=list(_PROGRAMS.values()))[burst]
    sizes = random.choice(list(_SIZES), burst.max() + 1, p=list(_SIZES.values()))[burst]
    gpus, program, count = (
        np.where(which == len(_PROGRAMS) - 1, sizes, 1),
        user * len(_PROGRAMS) + which,
        USERS * len(_PROGRAMS),
    )
    # A program keeps its #SBATCH lines and its runs resemble each other, which is what lets them be predicted.
    typical = np.exp(random.normal(8.2, 0.7, USERS)[user] + random.normal(0, 0.6, count)[program])
    spread, caution = np.exp(random.normal(0, 0.55, JOBS)), np.exp(random.normal(1, 0.5, count)[program])
    fate = random.choice(["COMPLETED", "FAILED", "CANCELLED"], JOBS, p=[0.78, 0.14, 0.08])
    reached = np.select([fate == "FAILED", fate == "CANCELLED"], [random.random(JOBS) ** 4, random.random(JOBS)], 1.0)
    for _ in range(16):
        limit = _LIMITS_S[np.minimum(np.searchsorted(_LIMITS_S, typical * caution), len(_LIMITS_S) - 1)]
        run = np.clip(typical * spread * reached, 2, limit).astype(np.int64)
        caution *= np.exp(2 * (_FAR_OFF - np.mean(2 * run < limit)))
        for name, nodes in _PARTITIONS.items():
            here = partition == name
            typical[here] *= _LOADS[name] * nodes * 8 * DAYS * DAY / (run[here] @ gpus[here])
    moment = ((pl.Series(submit) + int(START.timestamp())) * 1000).cast(TIME)
    jobs = {
        "job_id": np.arange(JOBS) + 100_001,
        "user": [f"user{nth + 1:03}" for nth in user],
        "name": np.array(list(_PROGRAMS))[which],
        "account": np.array(DEPARTMENTS)[department_of_user[user]],
        "partition": partition,
        "state": np.where(run == limit, "TIMEOUT", fate),
        "submit": moment,
        "eligible": moment,
        "run_s": run,
        "time_limit_s": limit,
        "nodes": -(-gpus // 8),
        "cpus": gpus * random.choice([4, 8, 12], count)[program],
        "mem_mib": np.where((gpus == 1) & (user % 50 == 49), 750, gpus * random.choice([32, 64, 120], count)[program])
        * 1024,
        "gpus": gpus,
        "gpu_type": partition,
        "required_gpu_type": partition,
    }
    return conform(pl.DataFrame(jobs))


def _bursts(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each job's user, submit second and burst, in order. People submit several at a time, mostly in working hours."""
    hour = np.arange(DAYS * 24)
    rhythm = (1 + 0.75 * np.sin((hour % 24 - 9) * np.pi / 12)) * np.where(hour // 24 % 7 < 5, 1, 0.55)
    users = np.append(np.arange(USERS), random.choice(USERS, JOBS, p=_shares(1 / np.arange(4, USERS + 4))))
    begins = (random.choice(hour, len(users), p=_shares(rhythm)) + random.random(len(users))) * HOUR
    burst = np.repeat(np.arange(len(users)), random.geometric(0.3, len(users)))[:JOBS]
    submit = np.minimum(begins[burst] + random.exponential(2 * MINUTE, JOBS), DAYS * DAY - 1).astype(np.int64)
    order = np.argsort(submit, kind="stable")
    return users[burst][order], submit[order], burst[order]


def dealt(sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A class for each item, such that the items' `sizes` divide as the `weights` do. Drawing would miss by more."""
    lacking, classes = _shares(weights) * sizes.sum(), np.zeros(len(sizes), np.int64)
    for item in np.argsort(-sizes, kind="stable"):
        classes[item] = np.argmax((lacking - sizes[item] / 2) / weights)
        lacking[classes[item]] -= sizes[item]
    return classes


def _shares(weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights / weights.sum())
