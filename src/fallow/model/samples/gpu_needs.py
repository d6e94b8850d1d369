"""How much of one GPU a run needed."""

import polars as pl

# Busy time and SM activity as fractions, peak memory, and the memory size of the GPU that the run had.
NEEDS = pl.Schema(dict.fromkeys(("need_busy", "need_sms", "need_mib", "gpu_mib"), pl.Float64()))
ASKS_ONE_GPU = ((pl.col("gpus") == 1) & ~pl.col("whole_nodes").fill_null(False)).fill_null(False) & (
    pl.col("nodes").fill_null(1) <= 1
)
ON_ONE_GPU = ASKS_ONE_GPU | (pl.col("shards") > 0).fill_null(False)
