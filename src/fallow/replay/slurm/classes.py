"""What a job's partition and QOS decide: its place in the queue, whom it preempts, and how it is preempted."""

from typing import NamedTuple

import numpy as np
import polars as pl

from fallow.replay.demands import distinct_rows
from fallow.replay.engine.common.layout import Int64s
from fallow.replay.engine.slurm.inputs import Classes, Mode, Right
from fallow.replay.slurm.columns import PARTITION, QOS
from fallow.slurm.site import Partition, Qos, Site

_HIGHEST_RANK = 0xFFFF


class JobClass(NamedTuple):
    """A job that never `ran` preempts nobody in a replay, since it did not in the record."""

    partition: str
    qos: str
    ran: bool


def with_classes(jobs: pl.DataFrame) -> tuple[pl.DataFrame, tuple[JobClass, ...]]:
    """Adds each job's `job_class`."""
    named, number = distinct_rows(
        jobs.select(pl.col("partition", "qos").fill_null(""), pl.col("cancelled_s").is_null())
    )
    classes = tuple(JobClass(*row) for row in named.select(PARTITION, QOS, "cancelled_s").iter_rows())
    return jobs.with_columns(job_class=number.astype(np.int32)), classes


def class_rules(classes: tuple[JobClass, ...], site: Site) -> Classes:
    preempts = np.array([[_right(one, other, site) for other in classes] for one in classes], np.uint8)
    mode, rank, exempt, grace = np.array([_as_victim(own, site) for own in classes], np.int64).T.copy()
    preempts *= mode != Mode.OFF
    no_reserve = np.array(["noreserve" in _qos(own, site).flags for own in classes], np.uint8)
    return Classes(preempts, (mode * preempts.any(axis=0)).astype(np.uint8), rank, exempt, grace, no_reserve)


def standing(classes: tuple[JobClass, ...], site: Site) -> tuple[Int64s, Int64s]:
    """For each class: how many levels of QOS may preempt it, all of which go first, and its partition's tier."""
    depth = dict.fromkeys(site.qos, 0)
    for _ in site.qos if site.preempts_by == "qos" else ():
        for name, qos in site.qos.items():
            depth |= {victim: max(depth[victim], depth[name] + 1) for victim in qos.preempts & depth.keys() - {name}}
    levels = np.array([depth.get(own.qos, 0) for own in classes], np.int64)
    return levels, np.array([_partition(own, site).tier for own in classes], np.int64)


def _qos(own: JobClass, site: Site) -> Qos:
    return site.qos.get(own.qos, Qos())


def _partition(own: JobClass, site: Site) -> Partition:
    return site.partitions.get(own.partition, Partition())


def _right(one: JobClass, other: JobClass, site: Site) -> Right:
    if not (one.ran and site.preempts_by):
        return Right.NEVER
    by_qos = site.preempts_by == "qos"
    flags = site.preempt_mode | (_qos(one, site) if by_qos else _partition(one, site)).preempt_mode
    if by_qos and one.qos == other.qos:
        return Right.BY_PRIORITY if "within" in flags else Right.NEVER
    may = other.qos in _qos(one, site).preempts if by_qos else _partition(one, site).tier > _partition(other, site).tier
    return Right.NEVER if not may else Right.BY_PRIORITY if "priority" in flags else Right.ALWAYS


def _as_victim(own: JobClass, site: Site) -> tuple[Mode, int, int, int]:
    """Its mode, rank, exempt time and grace time."""
    qos, partition = _qos(own, site), _partition(own, site)
    deciding, rank = (qos, qos.priority) if site.preempts_by == "qos" else (partition, partition.tier)
    named = (
        mode for words in (deciding.preempt_mode, site.preempt_mode) for mode in Mode if mode.name.lower() in words
    )
    mode = next(named, Mode.OFF)
    both = (found for _, found in site.qos_of(own.partition, own.qos))
    exempt_s = next((found.exempt_s for found in both if found.exempt_s is not None), site.scheduling.preempt_exempt_s)
    # The gang scheduler suspends a lower partition's jobs without asking how long they have run.
    is_at_once = mode == Mode.SUSPEND and site.preempts_by == "partition"
    return mode, min(rank, _HIGHEST_RANK), 0 if is_at_once else exempt_s, deciding.grace_s
