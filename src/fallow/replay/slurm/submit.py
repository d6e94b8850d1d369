"""What the submit module does to a job. docs/recommend.md states the same rules, and a test checks the Lua."""

from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class SubmitRule:
    """`predictor` gives a job's expected run time, and that times its share of the cluster is its area.

    The smallest jobs get a nice value of -`head_start`, which shrinks with the area's square root, to 0 at `large_s`.
    One-node jobs whose limit passes `short_s` stay off `short_nodes`, unless they ask for more than `node_cpus` or
    `node_gpus`, and so might have needed two nodes.
    """

    predictor: str = "limit"
    head_start: int = 0
    large_s: float = 1.0
    short_nodes: tuple[str, ...] = ()
    short_s: int = 0
    node_cpus: int | None = None
    node_gpus: int | None = None

    @property
    def acts(self) -> bool:
        return bool(self.head_start or self.short_nodes)

    @property
    def predicts(self) -> bool:
        return self.predictor != "limit" and bool(self.head_start)

    def expected_s(self) -> pl.Expr:
        return pl.coalesce("run_s" if self.predictor == "exact" else self.predictor, "limit_s").clip(lower_bound=1)

    def nice(self) -> pl.Expr:
        if not self.head_start:
            return pl.lit(0.0)
        area = pl.col("share") * self.expected_s()
        return -(self.head_start * (1 - (area / self.large_s).clip(upper_bound=1).sqrt())).floor()

    def avoids_short_nodes(self) -> pl.Expr:
        most = {"cpus": self.node_cpus, "gpus": self.node_gpus}
        small = (pl.col(name).fill_null(0) <= amount for name, amount in most.items() if amount)
        return pl.all_horizontal(pl.col("limit_s") > self.short_s, *small)
