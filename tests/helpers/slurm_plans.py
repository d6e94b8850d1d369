"""The reservations that a real Slurm logs in each backfill cycle, beside those of the plain model in the same state."""

import re
from datetime import UTC, datetime

import fallow
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.scheduling import Scheduling
from helpers.plain_planner import Job, Planner
from helpers.slurm_workload import NODES

LOG_PLANS = "SlurmctldDebug=verbose\nDebugFlags=Backfill\n"
# The record has whole seconds, so near an event it cannot tell what a cycle saw.
_UNSURE_S = 3


def plans(log, collection, *, modern):
    """(real, modelled) for each cycle that started no job. Each maps a waiting job's id to its start and nodes."""
    records = fallow.read_jobs(collection).to_dicts()
    events = [record[name].timestamp() for record in records for name in ("submit", "start", "end")]
    for stamp, text in re.findall(r"(?s)\[([^\]\n]+)\][^\n]*_attempt_backfill: beginning(.*?)completed testing", log):
        now = _seconds(stamp)
        if "Started" in text or min(abs(now - event) for event in events) <= _UNSURE_S:
            continue
        booked = re.findall(r"JobId=(\d+) to start at (\S+), end at \S+ on nodes (\S+)", text)
        running, waiting = [], {}
        for record in records:
            job = _job(record)
            if job.start <= now < job.start + job.run:
                running.append(job)
            elif job.arrival <= now < job.start:
                waiting[record["job_id"]] = job
        planner = Planner(now, [(4, 32)] * NODES, running, Scheduling(modern_backfill=modern))
        places = {name: planner.book(job, job.nodes) for name, job in waiting.items()}
        yield (
            {name: (_seconds(start), _numbers(nodes)) for name, start, nodes in booked},
            {name: (start, sorted(nodes)) for name, (start, nodes) in places.items() if nodes},
        )


def _job(record):
    start, width, limit = int(record["start"].timestamp()), record["nodes"], record["time_limit_s"]
    return Job(
        *(record["submit"].timestamp(), record["run_s"], limit, width),
        *(record["gpus"] // width, record["cpus"] // width, frozenset(range(NODES))),
        start=start,
        end=start + limit,
        seats=_numbers(record["node_list"]),
    )


def _seconds(stamp):
    return int(datetime.fromisoformat(stamp).replace(tzinfo=UTC).timestamp())


def _numbers(hosts):
    return sorted(int(host[1:]) - 1 for host in expand_hosts(hosts))
