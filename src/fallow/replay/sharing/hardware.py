"""A cluster's demands, once some of its GPUs are shared."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from fallow.replay.demands import Demands
from fallow.replay.engine.common.layout import Int64s
from fallow.replay.scenario import Scenario
from fallow.replay.sharing.plan import SHARDS_PER_GPU, SharingPlan


@dataclass(frozen=True)
class Divided:
    """`gpus` counts the shared GPUs in each row of `demands.capacity`. If `apart`, no job can take one whole.

    A job has the shape `shared_shape` when it asks for slots, and its old shape when it asks for a whole GPU.
    """

    demands: Demands
    gpus: Int64s
    apart: bool
    shared_shape: Int64s


def divide(scenario: Scenario, plan: SharingPlan, slots: Int64s, kept: Collection[str]) -> Divided:
    """Add shared GPUs to the demands, except on nodes in `kept`. `slots` is 0 for a job that does not share."""
    shape, old = scenario.jobs["shape"].to_numpy(), scenario.demands
    pairs, nth = np.unique((shape * (SHARDS_PER_GPU + 1) + slots)[slots > 0], return_inverse=True)
    copied, wanted = np.divmod(pairs, SHARDS_PER_GPU + 1)
    shared_shape = shape.copy()
    shared_shape[slots > 0] = len(old.width) + nth
    rows = np.append(np.arange(len(old.width)), copied)
    of_shapes = {name: getattr(old, name)[rows] for name in ("demand", "width", "group", "weightless", "partition")}
    grown = replace(old, shape_of_job=shared_shape, **of_shapes)
    slots_of_shape = np.append(np.zeros(len(old.width), np.int64), wanted)
    if scenario.pooled:
        gpus = np.array([0, 0, plan.pool_gpus(int(old.capacity[0, 0]))])
        return Divided(_with_pool(grown, plan, gpus[-1], slots_of_shape), gpus, True, shared_shape)
    chosen = {node.name for node in plan.nodes(scenario.cluster, kept)}
    gpus = np.array([node.gpus * (node.name in chosen) for node in scenario.hardware.nodes])
    return Divided(_with_slots(grown, plan, gpus, slots_of_shape), gpus, plan.method == "mig", shared_shape)


def _with_pool(demands: Demands, plan: SharingPlan, gpus: int, slots: Int64s) -> Demands:
    capacity = np.vstack([demands.capacity, [gpus * plan.slots_per_gpu]])
    capacity[0] -= gpus
    pool, each = np.where(slots > 0, 2, demands.group), np.eye(3, dtype=np.bool_)
    demand = np.where(slots[:, None] > 0, slots[:, None], demands.demand)
    return replace(demands, capacity=capacity, demand=demand, group=pool, partition=pool, allowed=each, members=each)


def _with_slots(demands: Demands, plan: SharingPlan, gpus: Int64s, slots: Int64s) -> Demands:
    """Add slots as the last resource. A job's slots must lie on one GPU, so a node offers only one GPU's."""
    capacity = np.column_stack([demands.capacity, (gpus > 0) * plan.slots_per_gpu])
    demand = np.column_stack([demands.demand, slots])
    demand[slots > 0, 0] = 0
    found = replace(demands, capacity=capacity, demand=demand, lent=(*demands.lent, False))
    if plan.method != "mig":
        return found
    group = demands.group + len(demands.allowed) * (demand[:, 0] > 0)
    return replace(found, group=group, allowed=np.vstack([demands.allowed, demands.allowed & (gpus == 0)]))
