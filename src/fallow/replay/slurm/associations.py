"""The tree of accounts and users that fair share ranks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.replay.engine.common.layout import Int32s
from fallow.replay.engine.slurm.inputs import Floats
from fallow.slurm.site import Association, Site

ROOT = "root"
Key = tuple[str, str | None]


def by_key(site: Site) -> dict[Key, Association]:
    return {(found.account, found.user): found for found in site.associations}


def lineage(known: Mapping[Key, Association], account: str, user: str | None) -> Iterator[Association]:
    """The associations from this one up to the root. An unlisted one gets one share, directly under the root."""
    if user is not None:
        yield known.get((account, user)) or Association(account, user)
    seen = set()
    while account not in seen and account != ROOT:
        seen.add(account)
        found = known.get((account, None)) or Association(account)
        yield found
        account = found.parent or ROOT
    yield known.get((ROOT, None)) or Association(ROOT)


@dataclass(frozen=True)
class AssociationTree:
    """The associations that fair share ranks, parents first, and what each had used when the period opened."""

    keys: tuple[Key, ...]
    parent: Int32s
    usage: Floats

    def shares(self, site: Site) -> Floats:
        known = by_key(site)
        shares = ((known.get(key) or Association(*key)).shares for key in self.keys)
        return np.array([np.inf if count is None else count for count in shares], np.float64)


def association_tree(jobs: pl.DataFrame, site: Site, usage: pl.DataFrame) -> tuple[pl.DataFrame, AssociationTree]:
    """Adds each job's `leaf`."""
    known = by_key(site)
    owner = [pl.col("account").fill_null(ROOT).alias("owner"), pl.col("user").fill_null("").alias("member")]
    owners = jobs.select(owner).unique().sort("owner", "member")
    numbers: dict[Key, int] = {(ROOT, None): 0}
    parents = [0]

    def place(account: str, user: str) -> int:
        above = 0
        for found in reversed(list(lineage(known, account, user))):
            # The members of an account without shares compete among its parent's.
            if found.user is None and found.shares is None:
                continue
            if (found.account, found.user) not in numbers:
                numbers[found.account, found.user] = len(parents)
                parents.append(above)
            above = numbers[found.account, found.user]
        return above

    # Users who ran nothing still take up ranks.
    for account, user in known:
        if user is not None:
            place(account, user)
    owners = owners.with_columns(leaf=pl.Series([place(*row) for row in owners.iter_rows()], dtype=pl.Int32))
    billed = usage.select(*owner, "billing").sort("owner", "member")
    leaves = np.array([place(account, user) for account, user, _ in billed.iter_rows()], np.int64)
    used = np.bincount(leaves, billed["billing"].to_numpy(), len(parents)).astype(np.float64)
    for number in range(len(parents) - 1, 0, -1):
        used[parents[number]] += used[number]
    placed = jobs.with_columns(owner).join(owners, on=["owner", "member"], how="left", maintain_order="left")
    return placed.drop("owner", "member"), AssociationTree(tuple(numbers), np.array(parents, np.int32), used)
