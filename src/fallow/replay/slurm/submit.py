"""What the submit module does to a job. docs/recommend.md states the same rules, and a test checks the Lua."""

from dataclasses import dataclass

import polars as pl

from fallow.slurm.site import Site, SubmitModule


@dataclass(frozen=True)
class SubmitRule(SubmitModule):
    @staticmethod
    def installed(site: Site) -> "SubmitRule":
        return SubmitRule(**vars(site.module)) if site.module else SubmitRule()

    @property
    def acts(self) -> bool:
        return bool(self.head_start or self.short_nodes)

    @property
    def predicts(self) -> bool:
        return self.predictor != "limit" and bool(self.head_start)

    def expected_s(self) -> pl.Expr:
        return pl.coalesce({"exact": "run_s", "limit": "limit_s"}.get(self.predictor, self.predictor), "limit_s").clip(
            lower_bound=1
        )

    def nice(self) -> pl.Expr:
        if not self.head_start:
            return pl.lit(0.0)
        area = pl.col("share") * self.expected_s()
        return -(self.head_start * (1 - (area / self.large_s).clip(upper_bound=1).sqrt())).floor() * self._covers()

    def avoids_short_nodes(self) -> pl.Expr:
        most = {"cpus": self.node_cpus, "gpus": self.node_gpus}
        small = (pl.col(name).fill_null(0) <= amount for name, amount in most.items() if amount)
        is_untied = pl.col("constraints").is_null() & pl.col("reservation").is_null()
        return pl.all_horizontal(pl.col("limit_s") > self.short_s, is_untied, self._covers(), *small)

    def _covers(self) -> pl.Expr:
        if not self.partitions:
            return pl.lit(True)
        return pl.col("partition").is_in(self.partitions).fill_null(False).all().over("entry_of")
