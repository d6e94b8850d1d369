"""How GPUs are shared: on which nodes, and which jobs get what part of one."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

import polars as pl

from fallow.model.cluster import Cluster, Node, by_kind
from fallow.model.errors import InputError
from fallow.sharing.mig import COMPUTE_SLICES, MEMORY_SLICES, PROFILES, Profile, may_have_mig

Way = Literal["shards", "mps", "mig"]
SHARDS_PER_GPU = 8
MEMORY_MARGIN = 1.2
# A job that needs more than half a GPU gets all of it. So two heavy jobs are never planned on one GPU.
MOST_SHARDS = SHARDS_PER_GPU // 2
_SLOWEST_ON_A_SLICE = 0.8
MIG_SIZES = tuple(profile.per_gpu for profile in PROFILES)


@dataclass(frozen=True)
class SharingPlan:
    """`nodes_pct` of each kind of node share their GPUs. Under MIG, each is cut into `mig_instances` equal slices.

    With `foresight`, each job's own use is known in advance. With `light_pct`, use is drawn at random, not measured.
    """

    method: Way = "shards"
    nodes_pct: int = 100
    mig_instances: int | None = None
    foresight: bool = False
    light_pct: int | None = None

    def __post_init__(self) -> None:
        if self.method not in get_args(Way):
            raise InputError(f"GPUs are shared by {', '.join(get_args(Way))}, not by {self.method!r}.")
        if not 0 < self.nodes_pct <= 100:
            raise InputError(f"the share of nodes is from 1 to 100 percent, not {self.nodes_pct}.")
        if self.mig_instances not in (MIG_SIZES if self.method == "mig" else (None,)):
            raise InputError(f"only MIG has instances, and a GPU holds {', '.join(map(str, MIG_SIZES))} alike.")

    @staticmethod
    def named(name: str, nodes_pct: int) -> "SharingPlan":
        plans = {"shards": SharingPlan("shards", nodes_pct), "mps": SharingPlan("mps", nodes_pct)}
        plans |= {f"mig{count}": SharingPlan("mig", nodes_pct, count) for count in MIG_SIZES}
        if name.lower() not in plans:
            raise InputError(f"--share takes {', '.join(plans)}, not {name!r}.")
        return plans[name.lower()]

    @property
    def profile(self) -> Profile | None:
        return next((profile for profile in PROFILES if profile.per_gpu == self.mig_instances), None)

    @property
    def is_assumed(self) -> bool:
        """Whether results are assumed: use is random, or the method is one never measured (MIG, MPS between users)."""
        return self.light_pct is not None or self.method != "shards"

    @property
    def slots_per_gpu(self) -> int:
        return self.mig_instances or SHARDS_PER_GPU

    @property
    def name(self) -> str:
        how = {"shards": "shards", "mps": "shards with MPS", "mig": f"MIG, {self.mig_instances} to a card,"}
        return f"{how[self.method]} on {self.nodes_pct}% of nodes" + ", with perfect knowledge" * self.foresight

    def slots(self, gpu_mib: int) -> pl.Expr:
        """Each job's slots, from a table of `Needs`. Null means a whole GPU, as for any job whose use is unknown."""
        busy, sms, mib = (pl.col(f"{'need' if self.foresight else 'known'}_{name}") for name in ("busy", "sms", "mib"))
        memory = MEMORY_MARGIN * mib / gpu_mib
        is_known = pl.all_horizontal(part.is_not_null() for part in (busy, mib, pl.col("need_busy", "need_mib")))
        if self.profile:
            fits = (memory <= self._memory_a_slot) & (self._pace(busy, sms) >= _SLOWEST_ON_A_SLICE)
            return pl.when(is_known, fits).then(1)
        shards = (SHARDS_PER_GPU * pl.max_horizontal(memory, busy)).ceil().clip(lower_bound=1)
        return pl.when(is_known, shards <= MOST_SHARDS).then(shards.cast(pl.Int32))

    def outgrows(self, slots: pl.Expr, gpu_mib: int) -> pl.Expr:
        return pl.col("need_mib") > slots * self._memory_a_slot * gpu_mib

    def pace(self) -> pl.Expr:
        """A job's speed with no neighbours, relative to a whole GPU. Only a MIG slice slows it."""
        return self._pace(pl.col("need_busy"), pl.col("need_sms")) if self.profile else pl.lit(1.0)

    def nodes(self, cluster: Cluster, kept: Collection[str] = ()) -> list[Node]:
        """The nodes to share: the last of each kind, which Slurm fills last. MIG takes at most half of a kind."""
        plain = (node for node in cluster.nodes if node.gpus and len(node.gres) == 1 and not node.shards)
        chosen = []
        for nodes in by_kind(node for node in plain if node.name not in kept):
            count = math.ceil(len(nodes) * self.nodes_pct / 100)
            if self.profile:
                count = min(count, len(nodes) // 2) * may_have_mig(next(iter(nodes[0].gres)))
            chosen += nodes[len(nodes) - count :]
        return chosen

    def pool_gpus(self, gpus: int) -> int:
        """How many of a pool's GPUs to share. Without nodes, they are set apart, as under MIG."""
        return min(math.ceil(gpus * self.nodes_pct / 100), gpus // 2)

    @property
    def _memory_a_slot(self) -> float:
        return self.profile.memory / MEMORY_SLICES if self.profile else 1 / SHARDS_PER_GPU

    def _pace(self, busy: pl.Expr, sms: pl.Expr) -> pl.Expr:
        """The assumed speed on a MIG slice: busy time grows only if the slice has too few SMs for the work."""
        assert self.profile
        return 1 / (1 - busy + pl.max_horizontal(busy, sms * COMPUTE_SLICES / self.profile.compute))
