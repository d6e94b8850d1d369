"""Associations' usage, from `sshare -a -P`."""

from pathlib import Path

import polars as pl

from fallow.formats.cluster.sacctmgr import listed_rows
from fallow.model.errors import InputError
from fallow.model.units import MINUTE
from fallow.slurm.scheduling import MODELLED_TRES

_SCHEMA = {"account": pl.String(), "user": pl.String(), **dict.fromkeys(("billing", *MODELLED_TRES), pl.Float64())}


def read_usage(text: str, path: Path) -> pl.DataFrame:
    """A row for each user of each account, with the decayed seconds that they have used of each TRES."""
    rows = []
    for number, row in listed_rows(text, path):
        minutes = dict(item.partition("=")[::2] for item in row.get("grptresraw", "").split(","))
        try:
            if row["user"]:
                used = (MINUTE * float(minutes.get(name, "0")) for name in MODELLED_TRES)
                rows.append((row["account"], row["user"], float(row["rawusage"]), *used))
        except (KeyError, ValueError) as error:
            raise InputError(f"{path}, line {number}: this is not a row of sshare's ({error}).") from error
    return pl.DataFrame(rows, _SCHEMA, orient="row").group_by("account", "user").sum()
