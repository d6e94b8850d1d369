"""A change that Slurm can apply, and the settings that it comes to on a given site."""

from dataclasses import dataclass, replace

import polars as pl

from fallow.model.cluster import Cluster, Node, by_kind
from fallow.model.units import MINUTE, counted, format_duration
from fallow.replay.sharing.plan import SharingPlan
from fallow.replay.slurm.model import Setup
from fallow.replay.slurm.submit import SubmitRule
from fallow.replay.slurm.world import World
from fallow.slurm.scheduling import WEIGHTS, Scheduling

_MOST_POINTS = 2**29
_COARSEST_S = 15 * MINUTE
# The head start falls to nothing at this quantile of area.
_LARGE = 0.99
_FEWEST_ALIKE_FOR_A_POOL = 4
_BY = {"limit": "time limit", "last-two": "last two runs", "learned": "prediction", "exact": "true run time"}


@dataclass(frozen=True)
class Change:
    """None leaves a thing as it is. Priority is stated as the waiting that it is worth, whatever the site's weights.

    `head_start_s` acts on run times as `predictor` expects them. `short_pool_pct` of the nodes are
    kept from one-node jobs whose limit passes `short_pool_s`. `user_cap` is in units of the main resource.
    """

    head_start_s: int | None = None
    predictor: str = "limit"
    age_factor: int | None = None
    fair_share_s: int | None = None
    small_first_s: int | None = None
    bf_job_part_count_reserve: int | None = None
    bf_min_age_reserve_s: int | None = None
    bf_window_s: int | None = None
    bf_resolution_s: int | None = None
    bf_interval_s: int | None = None
    bf_max_job_test: int | None = None
    bf_max_job_user: int | None = None
    packing: bool = False
    short_pool_pct: int | None = None
    short_pool_s: int | None = None
    user_cap: int | None = None
    sharing: SharingPlan | None = None

    @property
    def backfill(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name.startswith("bf_") and value is not None}

    @property
    def moves_priorities(self) -> bool:
        return bool(self.head_start_s or self.age_factor or self.fair_share_s or self.small_first_s)

    @property
    def name(self) -> str:
        parts = [
            self.head_start_s and f"head start {span(self.head_start_s)} by {_BY[self.predictor]}",
            self.age_factor and f"age weight {self.age_factor}x",
            self.fair_share_s and f"fair share worth {span(self.fair_share_s)}",
            self.small_first_s and f"size weight worth {span(self.small_first_s)}",
            self.bf_job_part_count_reserve and f"reserve for {counted(self.bf_job_part_count_reserve, 'job')}",
            *(
                f"{name.removesuffix('_s')} {span(value) if name.endswith('_s') else value}"
                for name, value in self.backfill.items()
                if name != "bf_job_part_count_reserve"
            ),
            self.packing and "packing",
            self.short_pool_s and f"{self.short_pool_pct}% of nodes for jobs up to {span(self.short_pool_s)}",
            self.user_cap and f"cap of {self.user_cap} per user",
            self.sharing and self.sharing.name,
        ]
        return " + ".join(part for part in parts if isinstance(part, str))


def span(seconds: float) -> str:
    return format_duration(seconds).replace(".0 ", " ")


def setup_for(change: Change, earlier: World) -> Setup:
    """What is measured for it, such as how large a large job is, comes from the earlier part of the log alone."""
    settings = replace(earlier.scheduling, **change.backfill)  # type: ignore[arg-type]
    rule = SubmitRule(change.predictor)
    if change.moves_priorities:
        settings = _reweighted(with_age(settings), change)
    if change.head_start_s:
        area = pl.col("share") * rule.expected_s()
        large_s = earlier.jobs.drop_nulls("job").select(area.quantile(_LARGE)).item()
        rule = replace(rule, head_start=_points(change.head_start_s, settings), large_s=float(f"{large_s or 1:.3g}"))
    if change.packing:
        settings = replace(settings, bf_busy_nodes=True, least_loaded=False)
    if change.short_pool_pct and change.short_pool_s:
        nodes = pool_nodes(earlier.cluster, change.short_pool_pct)
        rule = replace(
            rule,
            short_nodes=tuple(node.name for node in nodes),
            short_s=change.short_pool_s,
            node_cpus=min((node.cpus for node in nodes if node.cpus), default=None),
            node_gpus=min((node.gpus for node in nodes if node.gpus), default=None),
        )
    return Setup(settings, rule, change.user_cap)


def with_age(settings: Scheduling) -> Scheduling:
    """Multifactor priority that rises with age, by a point a minute or by as much as fair share or size can give."""
    if not settings.multifactor:
        # Weights that the basic plugin ignores would come to life.
        settings = replace(settings, multifactor=True, weight_tres=(), **dict.fromkeys(WEIGHTS.values(), 0))  # type: ignore[arg-type]
    scale = weight_scale(settings)
    weight = settings.weight_age or max(settings.max_age_s // MINUTE, settings.weight_fair_share, settings.weight_size)
    weights = {field: scale * getattr(settings, field) for field in WEIGHTS.values()} | {"weight_age": scale * weight}
    return replace(settings, weight_tres=tuple((name, scale * w) for name, w in settings.weight_tres), **weights)  # type: ignore[arg-type]


def weight_scale(settings: Scheduling) -> int:
    """Priorities are whole numbers. Scaling every weight alike keeps today's order, and lets a head start count."""
    largest = max(*(getattr(settings, field) for field in WEIGHTS.values()), *(w for _, w in settings.weight_tres))
    scale = 1
    while 0 < scale * settings.weight_age * _COARSEST_S < settings.max_age_s and 10 * scale * largest <= _MOST_POINTS:
        scale *= 10
    return scale if settings.multifactor else 1


def pool_nodes(cluster: Cluster, pct: int) -> list[Node]:
    """The last few of each kind of node. Others of the kind remain, so every one-node job still fits."""
    alike = (nodes for nodes in by_kind(cluster.nodes) if len(nodes) >= _FEWEST_ALIKE_FOR_A_POOL)
    return [node for nodes in alike for node in nodes[-max(1, len(nodes) * pct // 100) :]]


def _reweighted(settings: Scheduling, change: Change) -> Scheduling:
    settings = replace(settings, weight_age=min(_MOST_POINTS, settings.weight_age * (change.age_factor or 1)))
    if change.fair_share_s:
        settings = replace(settings, weight_fair_share=_points(change.fair_share_s, settings))
    if change.small_first_s:
        settings = replace(settings, weight_size=_points(change.small_first_s, settings), favor_small=True)
    return settings


def _points(waited_s: int, settings: Scheduling) -> int:
    return min(_MOST_POINTS, max(1, round(settings.weight_age * waited_s / settings.max_age_s)))
