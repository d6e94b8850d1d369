"""Everything that `fallow recommend` says, as data."""

from dataclasses import dataclass

from fallow.model.cluster import Resource
from fallow.model.jobs.history import Trait
from fallow.model.notices import Notice
from fallow.recommend.comparison import Comparison
from fallow.recommend.slurm_files.configuration import Configuration
from fallow.recommend.slurm_files.shards import ShardLines
from fallow.recommend.slurm_files.table import Table
from fallow.slurm.missing import Missing


@dataclass(frozen=True)
class Recommendation:
    """`configuration` applies the winner. `table` is the submit module's first table, renewed every `refresh_s`.

    `shards` switches sharing on, and `sharing_module` is then the module with both the winner's rules and its own.
    A change is not written while a setting that is needed to tell that it is safe is `missing`.
    """

    comparison: Comparison
    resource: Resource
    traits: frozenset[Trait]
    refresh_s: int
    configuration: Configuration | None
    table: Table | None
    notices: tuple[Notice, ...]
    shards: ShardLines | None = None
    sharing_module: str | None = None
    missing: tuple[Missing, ...] = ()
