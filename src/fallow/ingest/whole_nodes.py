"""Attributing samples that name no job to the job that had all of the node's GPUs at the time."""

from functools import cached_property
from pathlib import Path

import polars as pl

from fallow.ingest.stores import stored_jobs
from fallow.model.jobs.table import BEGAN, STOPPED
from fallow.slurm.hostlist import hosts_if_valid


class WholeNodeJobs:
    def __init__(self, store: Path, cluster_name: str | None) -> None:
        self._store, self._cluster_name = store, cluster_name

    def holders(self, node: str, gpus: int, first_ms: int, last_ms: int) -> list[tuple[str, str, int, int]]:
        """Holdings for the runs that had `gpus` GPUs on each of their nodes, with no other GPU job beside them."""
        runs = self._runs.filter(node=node).sort("start")
        # A job with more GPUs than that shows that the samples cover only some of the node's GPUs.
        if (runs.filter(nodes=1)["gpus"] > gpus).any():
            return []
        after_all_before = (pl.col("start") >= pl.col("end").cum_max().shift()).fill_null(True)
        before_the_next = (pl.col("end") <= pl.col("start").shift(-1)).fill_null(True)
        whole = runs.filter(after_all_before & before_the_next & (pl.col("gpus") == pl.col("nodes") * gpus))
        whole = whole.filter(pl.col("start") < last_ms, pl.col("end") > first_ms)
        return whole.select("key", pl.lit("whole node"), "start", "end").rows()

    @cached_property
    def _runs(self) -> pl.DataFrame:
        """A row for each node of each run with GPUs."""
        jobs = stored_jobs(self._store, self._cluster_name, pl.sum_horizontal("gpus", "shards", "mig_slices") > 0)
        key = pl.coalesce("job_id_raw", "job_id")
        runs = jobs.select("node_list", "nodes", "gpus", key=key, start=BEGAN * 1000, end=STOPPED * 1000).drop_nulls()
        pairs = [(hosts, node) for hosts in runs["node_list"].unique() for node in hosts_if_valid(hosts)]
        return runs.join(pl.DataFrame(pairs, {"node_list": pl.String, "node": pl.String}, orient="row"), on="node_list")
