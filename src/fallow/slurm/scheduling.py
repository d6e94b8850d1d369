"""The settings of Slurm's scheduler that Fallow models, with Slurm's defaults, and their names in slurm.conf."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fallow.model.errors import InputError
from fallow.model.units import DAY, MINUTE

Version = tuple[int, ...]
MODERN_BACKFILL_SINCE: Version = (24, 11)
GRACE_MARK_SINCE: Version = (24, 5)
GRACE_MARK_CLEARED_SINCE: Version = (26, 5, 5)
MULTIFACTOR_BY_DEFAULT_SINCE: Version = (23, 11)


@dataclass(frozen=True)
class Scheduling:
    """A count of 0 means no limit. `weight_tres` pairs a resource's name in Slurm with its weight."""

    multifactor: bool = False
    weight_age: int = 0
    weight_association: int = 0
    weight_fair_share: int = 0
    weight_size: int = 0
    weight_partition: int = 0
    weight_qos: int = 0
    weight_tres: tuple[tuple[str, float], ...] = ()
    favor_small: bool = False
    priority_flags: tuple[str, ...] = ()
    max_age_s: int = 7 * DAY
    half_life_s: int = 7 * DAY
    calc_period_s: int = 5 * MINUTE

    backfill: bool = True
    bf_interval_s: int = 30
    bf_window_s: int = DAY
    bf_window_linear_s: int = 0
    bf_resolution_s: int = 60
    bf_max_job_test: int = 500
    bf_max_job_user: int = 0
    bf_max_job_part: int = 0
    bf_max_job_start: int = 0
    bf_job_part_count_reserve: int = 0
    bf_max_job_array_resv: int = 20
    bf_min_age_reserve_s: int = 0
    bf_busy_nodes: bool = False
    default_queue_depth: int = 100
    partition_job_depth: int = 0
    sched_interval_s: int = 60
    least_loaded: bool = False
    modern_backfill: bool = True

    youngest_first: bool = False
    strict_order: bool = False
    reorder_count: int = 1
    min_exempt_priority: int = 2**32
    preempt_exempt_s: int = 0
    requeue_delay_s: int = 120
    # A preemptor picks no further victims for KillWait plus MessageTimeout.
    preempt_pause_s: int = 40
    # Whether a victim that ends by itself in its grace time counts as preempted, and so is requeued.
    ends_in_grace_count: bool = True
    # Whether Slurm forgets to clear that mark from a victim that it kills. Its next full run is then requeued too.
    signal_outlasts_run: bool = False

    @property
    def has_weights(self) -> bool:
        return self.multifactor and any([self.weight_tres, *(getattr(self, field) for field in WEIGHTS.values())])


class Parameter(NamedTuple):
    """An option of SchedulerParameters: its field in `Scheduling`, the factor to that field's unit, and its range."""

    field: str
    unit: int = 1
    least: int = 0
    most: int = 2**31 - 1


NUMBER_PARAMETERS: Mapping[str, Parameter] = {
    "bf_interval": Parameter("bf_interval_s", least=1, most=10_800),
    "bf_window": Parameter("bf_window_s", MINUTE, least=1, most=43_200),
    "bf_window_linear": Parameter("bf_window_linear_s"),
    "bf_resolution": Parameter("bf_resolution_s", least=1, most=3600),
    "bf_max_job_test": Parameter("bf_max_job_test", least=1, most=1_000_000),
    "bf_max_job_user": Parameter("bf_max_job_user"),
    "bf_max_job_part": Parameter("bf_max_job_part"),
    "bf_max_job_start": Parameter("bf_max_job_start", most=10_000),
    "bf_job_part_count_reserve": Parameter("bf_job_part_count_reserve", most=100_000),
    "bf_max_job_array_resv": Parameter("bf_max_job_array_resv", most=1000),
    "bf_min_age_reserve": Parameter("bf_min_age_reserve_s", most=30 * DAY),
    "default_queue_depth": Parameter("default_queue_depth", least=1),
    "partition_job_depth": Parameter("partition_job_depth"),
    "sched_interval": Parameter("sched_interval_s", least=1),
    "requeue_delay": Parameter("requeue_delay_s"),
    # These are in PreemptParameters, or before Slurm 23.02 in SchedulerParameters with a prefix.
    "reorder_count": Parameter("reorder_count", most=100),
    "preempt_reorder_count": Parameter("reorder_count", most=100),
    "min_exempt_priority": Parameter("min_exempt_priority", most=2**32),
}
MODELLED_TRES = ("cpu", "mem", "node", "gres/gpu")
FLAG_PARAMETERS: Mapping[str, str] = {
    "bf_busy_nodes": "bf_busy_nodes",
    **{prefix + name: name for prefix in ("", "preempt_") for name in ("youngest_first", "strict_order")},
}
WEIGHTS: Mapping[str, str] = {
    "PriorityWeightAge": "weight_age",
    "PriorityWeightAssoc": "weight_association",
    "PriorityWeightFairshare": "weight_fair_share",
    "PriorityWeightJobSize": "weight_size",
    "PriorityWeightPartition": "weight_partition",
    "PriorityWeightQOS": "weight_qos",
}
PERIODS: Mapping[str, str] = {
    "PriorityMaxAge": "max_age_s",
    "PriorityDecayHalfLife": "half_life_s",
    "PriorityCalcPeriod": "calc_period_s",
}


def parse_version(text: str) -> Version:
    found = re.fullmatch(r"(?:slurm[ -]?(?:wlm )?)?(\d\d)\.(\d\d?)(?:\.(\d+))?(?:[-.]\S*)?", text.strip().lower())
    if not found:
        raise InputError(f"{text!r} is not a version of Slurm such as 24.11.5. `sinfo --version` prints yours.")
    return tuple(int(part) for part in found.groups() if part)
