"""What a job asked for, where the record and the site's settings tell more than its allocation does."""

from collections.abc import Iterator, Mapping

import polars as pl

from fallow.model.cluster import Cluster
from fallow.replay.slurm.associations import ROOT, Key, by_key, lineage
from fallow.slurm.features import meets
from fallow.slurm.site import Association, Partition, Qos, Site

c = pl.col
_OWNER = ("user", "account", "partition", "qos")
# Slurm rounds a request up to whole cores. An allocation that exceeds it by more has another cause.
_ROUNDING_CPUS = 4


def asked_for(tres: str) -> pl.Expr:
    return c("req_tres").str.extract(rf"(?:^|,){tres}=(\d+)(?:,|$)").cast(pl.Int64, strict=False)


def with_requests(jobs: pl.DataFrame, cluster: Cluster, site: Site) -> pl.DataFrame:
    """Marks the jobs that took `whole_nodes`, and adds their `asked_cpus` and `asked_gpus`.

    A constraint that the cluster's features explain replaces the GPU type that stood in for it. Any other is dropped.
    """
    is_met = _is_met(jobs, cluster)
    asked_type = c("req_tres").str.extract(r"gres/gpu:([^=,]+)=").str.to_lowercase()
    is_free = is_met & c("req_tres").is_not_null() & (c("mig_slices").fill_null(0) == 0)
    jobs = jobs.with_columns(
        constraints=pl.when(is_met).then("constraints"),
        required_gpu_type=pl.when(is_free).then(asked_type).otherwise("required_gpu_type"),
        whole_nodes=pl.when(_took_whole_nodes(jobs, cluster, site)).then(True).otherwise("whole_nodes"),
    )
    request = pl.when("whole_nodes").then("req_tres").alias("req_tres")
    asked = jobs.select(request).select(
        asked_cpus=asked_for("cpu"),
        asked_gpus=pl.when(c("req_tres").is_not_null()).then(asked_for("gres/gpu").fill_null(0)),
    )
    return jobs.with_columns(asked)


def with_longest_limits(jobs: pl.DataFrame, site: Site) -> pl.DataFrame:
    """Adds `most_s`, the longest limit that MaxTime and MaxWall allow, and `is_admitted` to the job's partition."""
    limited: tuple[Qos | Association, ...] = (*site.qos.values(), *site.associations)
    if not (site.partitions or any(found.max_wall_s for found in limited)):
        return jobs.with_columns(most_s=pl.lit(None, pl.Int64), is_admitted=True)
    owners, known = jobs.select(_OWNER).unique(), by_key(site)
    rows = [
        (min(_longest(job, site, known), default=None), _admits(job, site, known))
        for job in owners.fill_null("").iter_rows(named=True)
    ]
    found = pl.DataFrame(rows, {"most_s": pl.Int64, "is_admitted": pl.Boolean}, orient="row")
    return jobs.join(owners.hstack(found), on=_OWNER, how="left", nulls_equal=True, maintain_order="left")


def _is_met(jobs: pl.DataFrame, cluster: Cluster) -> pl.Expr:
    """Whether a node of the job's partition has the features that it asked for."""
    kinds = {(node.features, node.partitions) for node in cluster.nodes if node.features}
    asked = jobs.select(c("partition").fill_null(""), "constraints").drop_nulls().unique().rows() if kinds else []

    def offered(partition: str) -> set[tuple[str, ...]]:
        own = {features for features, names in kinds if set(partition.split(",")) & set(names)}
        return own if set(partition.split(",")) & set(cluster.partitions) else {features for features, _ in kinds}

    met = [f"{partition} {text}" for partition, text in asked if any(meets(text, own) for own in offered(partition))]
    return pl.format("{} {}", c("partition").fill_null(""), "constraints").is_in(met) if met else pl.lit(False)


def _took_whole_nodes(jobs: pl.DataFrame, cluster: Cluster, site: Site) -> pl.Expr:
    """By its partition's setting, or because it held all of its nodes' CPUs and had asked for clearly fewer."""
    by_setting = c("partition").is_in([name for name, partition in site.partitions.items() if partition.exclusive])
    sizes = {f"{name}:{node.cpus}" for node in cluster.nodes if node.cpus for name in node.partitions or ("",)}
    each = c("cpus") // c("nodes")
    if not jobs.select(each.is_in([node.cpus for node in cluster.nodes if node.cpus]).any()).item():
        return by_setting
    is_full = pl.format("{}:{}", c("partition") if cluster.partitions else pl.lit(""), each).is_in(list(sizes))
    return by_setting | (is_full & (asked_for("cpu") + _ROUNDING_CPUS * c("nodes") <= c("cpus")))


def _longest(job: Mapping[str, str], site: Site, known: Mapping[Key, Association]) -> Iterator[int]:
    partition, own = site.partitions.get(job["partition"], Partition()), site.qos.get(job["qos"].lower(), Qos())
    if partition.max_time_s and "partitiontimelimit" not in own.flags:
        yield partition.max_time_s
    walls = [qos.max_wall_s for _, qos in site.qos_of(job["partition"], job["qos"])]
    walls += [found.max_wall_s for found in lineage(known, job["account"] or ROOT, job["user"])]
    if site.enforces_limits and (wall_s := next(filter(None, walls), None)):
        yield wall_s


def _admits(job: Mapping[str, str], site: Site, known: Mapping[Key, Association]) -> bool:
    lines = site.partitions.get(job["partition"], Partition()).lines
    own = {
        "accounts": {found.account.lower() for found in lineage(known, job["account"], None)},
        "qos": {job["qos"].lower()},
    }
    for kind, names in own.items():
        allowed, denied = (
            set(lines.get(f"{verb}{kind}", "").lower().split(",")) - {"", "all"} for verb in ("allow", "deny")
        )
        if (names.isdisjoint(allowed) if allowed else names & denied) and "" not in names:
            return False
    return True
