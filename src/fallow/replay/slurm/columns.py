"""Slurm's names for the workload's columns."""

from collections.abc import Mapping

import polars as pl

TRES_COLUMNS = {"billing": "billing", "cpu": "cpus", "mem": "mem_mib", "node": "nodes", "gres/gpu": "gpus"}
TRES_NAMES = {column: name for name, column in TRES_COLUMNS.items()}
# Without the cluster's partitions, a job that never ran keeps its list of them.
PARTITION = pl.col("partition").str.extract(r"^([^,]*)")
QOS = pl.col("qos").str.to_lowercase()


def looked_up(key: pl.Expr, values: Mapping[str, float], default: float) -> pl.Expr:
    if set(values.values()) <= {default}:
        return pl.lit(default, pl.Float64)
    numbers = pl.Series(list(values.values()), dtype=pl.Float64)
    return key.replace_strict(pl.Series(list(values), dtype=pl.String), numbers, default=None).fill_null(default)
