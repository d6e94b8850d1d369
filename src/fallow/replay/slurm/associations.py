"""The tree of accounts and users that fair share ranks."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from fallow.replay.engine.slurm.inputs import Tree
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


def association_tree(jobs: pl.DataFrame, site: Site) -> tuple[pl.DataFrame, Tree]:
    """Adds each job's `leaf` and `association_priority`. The tree's arrays for jobs are left empty."""
    known = by_key(site)
    owner = [pl.col("account").fill_null(ROOT).alias("owner"), pl.col("user").fill_null("").alias("member")]
    owners = jobs.select(owner).unique().sort("owner", "member")
    numbers: dict[Key, int] = {(ROOT, None): 0}
    parents, shares = [0], [1.0]

    def place(account: str, user: str) -> int:
        above = 0
        for found in reversed(list(lineage(known, account, user))):
            # The members of an account without shares compete among its parent's.
            if found.user is None and found.shares is None:
                continue
            if (found.account, found.user) not in numbers:
                numbers[found.account, found.user] = len(parents)
                parents.append(above)
                shares.append(np.inf if found.shares is None else found.shares)
            above = numbers[found.account, found.user]
        return above

    # Users who ran nothing still take up ranks.
    for account, user in known:
        if user is not None:
            place(account, user)
    owners = owners.with_columns(
        leaf=pl.Series([place(*row) for row in owners.iter_rows()], dtype=pl.Int32),
        association_priority=pl.Series(
            [next(lineage(known, *row)).priority for row in owners.iter_rows()], dtype=pl.Int64
        ),
    )
    is_user = np.array([user is not None for _, user in numbers], np.uint8)
    tree = Tree(np.array(parents, np.int32), np.array(shares), is_user, np.zeros(0, np.int32), np.zeros(0))
    placed = jobs.with_columns(owner).join(owners, on=["owner", "member"], how="left", maintain_order="left")
    return placed.drop("owner", "member"), tree
