"""The site's reservations as a replay takes them: whole nodes, from when the record shows them in force."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from fallow.model.cluster import Cluster
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import BEGAN, FIRST_HOST, has
from fallow.model.reservation import Reservation
from fallow.model.timeline import ALWAYS
from fallow.model.units import DAY
from fallow.slurm.hostlist import hosts_if_valid

c = pl.col
# A reservation may drain nodes this long before it begins.
_AHEAD_S = 30 * DAY


@dataclass(frozen=True)
class Window:
    """A reservation of whole `nodes`. Accounting does not say when it was made, but it was not before `known`."""

    name: str
    known: int
    start: int
    end: int
    nodes: frozenset[str]
    flags: frozenset[str]


def with_all_members(scope: Scope) -> Scope:
    """Names the reservation of the jobs that started in one. Slurm omits it for some that came before it began."""
    listed = [held for held in scope.reservations if held.nodes]
    if not (listed and has(scope.jobs, "node_list")):
        return scope
    hosts = pl.DataFrame(
        [(node, held.start, held.end, held.name) for held in listed for node in held.nodes or ()],
        {"host": pl.String, "began": pl.Int64, "until": pl.Int64, "name": pl.String},
        orient="row",
    )
    runs = scope.jobs.select(host=FIRST_HOST, began=BEGAN).with_row_index("row").sort("began")
    runs = runs.join_asof(hosts.sort("began"), on="began", by="host", check_sortedness=False).sort("row")
    name = runs.select(pl.when(c("began") < c("until")).then("name")).to_series()
    return replace(scope, jobs=scope.jobs.with_columns(c("reservation").fill_null(name)))


def reserved_windows(scope: Scope, cluster: Cluster) -> tuple[Window, ...]:
    """The reservations that bear on the period, by their start. Those of some cores only are left out."""
    if not (scope.reservations and scope.period):
        return ()
    begin, end = scope.period
    runs = scope.jobs.select(
        "node_list", "reservation", began=BEGAN, planned=BEGAN + pl.coalesce("time_limit_s", "run_s")
    ).drop_nulls(["node_list", "began"])
    near = (held for held in scope.reservations if held.end > begin and held.start < end + _AHEAD_S)
    windows = (window for held in near for window in _window(held, runs, cluster, max(end, held.start + DAY)))
    return tuple(sorted(windows, key=lambda window: window.start))


def _window(held: Reservation, runs: pl.DataFrame, cluster: Cluster, latest: int) -> Iterator[Window]:
    runs = runs.filter(c("began") < held.end, c("planned") > held.start)
    lists = runs["node_list"].unique()
    hosts = pl.Series("node", [list(hosts_if_valid(listed)) for listed in lists], pl.List(pl.String))
    seats = runs.join(pl.DataFrame([lists, hosts]).explode("node"), on="node_list")
    if held.nodes is None:
        nodes = _likely_nodes(held, seats, cluster)
    else:
        nodes = frozenset(held.nodes)
        if held.cpus and held.cpus < sum(node.cpus or 0 for node in cluster.nodes if node.name in nodes):
            return
    # Slurm would not have started these jobs had it known of the reservation.
    last = seats.filter(c("reservation").is_null(), c("node").is_in(list(nodes)))["began"].max()
    known = last + 1 if isinstance(last, int) else ALWAYS[0]
    if nodes and known < held.end:
        yield Window(held.name, known, held.start, min(held.end, latest), nodes, frozenset(held.flags or ()))


def _likely_nodes(held: Reservation, seats: pl.DataFrame, cluster: Cluster) -> frozenset[str]:
    """For a listing without nodes: its own jobs' nodes and then those that others left, up to its CPUs."""
    own = set(seats.filter(reservation=held.name)["node"])
    others = seats.filter(c("reservation").ne_missing(held.name))
    last = dict(others.group_by("node").agg(pl.max("began")).iter_rows())
    chosen, left = set(), held.cpus
    for node in sorted(cluster.nodes, key=lambda node: (node.name not in own, last.get(node.name, ALWAYS[0]))):
        if node.cpus and node.cpus <= left and (node.name in own or last.get(node.name, ALWAYS[0]) < held.start):
            chosen.add(node.name)
            left -= node.cpus
    return frozenset(chosen)
