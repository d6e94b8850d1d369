"""What state a cluster's hardware was in at each moment: held, down, under maintenance, reserved or idle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fallow.model.cluster import Cluster, Node, Resource
from fallow.model.jobs.scope import Scope
from fallow.model.jobs.table import BEGAN, STOPPED
from fallow.model.reservation import Reservation
from fallow.model.steps import Floats, Steps, Stretches
from fallow.slurm.hostlist import hosts_if_valid

# A node in several of these states counts in the first, as in sreport. `absent` is Slurm's FUTURE.
_STATES = ("absent", "maintenance", "down", "reserved")
_MARKS = {"node": pl.String(), "state": pl.String(), "begin": pl.Int64(), "end": pl.Int64()}
_BATCH_JOBS = 250_000
c = pl.col
# How much a node has of the hardware in question.
Amount = Callable[[Node], float]


@dataclass(frozen=True)
class Levels:
    """The amounts in each stretch of `time`. The last five add up to `capacity`, unless `held` alone is more."""

    time: Stretches
    capacity: Floats
    held: Floats
    maintenance: Floats
    down: Floats
    reserved: Floats
    idle: Floats

    @property
    def up_hours(self) -> float:
        return self.time.hours(self.capacity) - self.time.hours(self.down) - self.time.hours(self.maintenance)


def measure_levels(
    scope: Scope, resource: Resource, size: pl.Expr, amount: Amount | None = None, others: Sequence[Steps] = ()
) -> Levels:
    """The levels of `resource`, or of the part of it that `amount` counts, of which each job holds `size`.

    Time is also cut wherever one of `others` changes.
    """
    of_node: Amount = amount or (lambda node: node.amount(resource))

    def total(cluster: Cluster) -> float:
        return sum(map(of_node, cluster.nodes)) or (0 if amount and cluster.nodes else cluster.total(resource) or 0)

    held = Steps.of(scope.jobs, BEGAN, STOPPED, size)
    capacity = _steps([(begin, end, total(cluster)) for begin, end, cluster in scope.eras])
    on_nodes, in_part = _unavailable(scope, size, of_node), _reserved_in_part(scope, resource, size, of_node)
    parts = [steps for _, *both in in_part for steps in both]
    time = Stretches.of(scope.covers, held, capacity, *on_nodes.values(), *parts, *others)
    busy, whole = time.levels(held), (time.levels(capacity) - time.levels(on_nodes["absent"])).clip(min=0)
    free, found = (whole - busy).clip(min=0), {}
    for state in _STATES[1:]:
        level = time.levels(on_nodes[state])
        for kind, set_aside, used in in_part:
            if kind == state:
                level += (time.levels(set_aside) - time.levels(used)).clip(min=0)
        # Without node lists, this alone keeps a job on a draining node from counting twice.
        found[state] = np.minimum(level, free, out=level)
        free -= found[state]
    return Levels(time, whole, busy, **found, idle=free)


def _steps(rows: list[tuple[int, int, float]]) -> Steps:
    frame = pl.DataFrame(rows, {"begin": pl.Int64, "end": pl.Int64, "level": pl.Float64}, orient="row")
    return Steps.of(frame, c("begin"), c("end"), c("level"))


def _nodes_of(reservation: Reservation, scope: Scope) -> tuple[list[Node], bool]:
    """The nodes on which a reservation may lie, and whether it takes all of each."""
    clusters = [cluster for begin, end, cluster in scope.eras if reservation.start < end and begin < reservation.end]
    listed = None if reservation.nodes is None else set(reservation.nodes)
    by_name = {node.name: node for cluster in clusters for node in cluster.nodes}
    nodes = [node for name, node in by_name.items() if listed is None or name in listed]
    cpus = sum(node.cpus or 0 for node in nodes)
    return nodes, reservation.cpus >= cpus > 0 or (listed is not None and not (reservation.cpus and cpus))


def node_states(scope: Scope) -> pl.DataFrame:
    """Each stretch in which a whole `node` was in a `state`, from `begin` to `end`. They may overlap."""
    is_future = c("state").str.starts_with("FUT").fill_null(False)
    outages = scope.outages.select(
        "node",
        state=pl.when(is_future).then(pl.lit("absent")).otherwise(pl.lit("down")),
        begin=c("start").dt.epoch("s"),
        end=pl.coalesce("end", "seen").dt.epoch("s").fill_null(scope.covers[-1][1]),
    )
    rows = []
    for reservation in _in_period(scope):
        nodes, is_whole = _nodes_of(reservation, scope)
        rows += [(node.name, _state(reservation), reservation.start, reservation.end) for node in nodes if is_whole]
    states = pl.concat([outages, pl.DataFrame(rows, _MARKS, orient="row")])
    return states.with_columns(c("begin", "end").clip(*scope.period or ())).filter(c("begin") < c("end"))


def _in_period(scope: Scope) -> list[Reservation]:
    begin, end = scope.covers[0][0], scope.covers[-1][1]
    return [reservation for reservation in scope.reservations if reservation.start < end and reservation.end > begin]


def _state(reservation: Reservation) -> str:
    return "maintenance" if reservation.is_maintenance else "reserved"


def _unavailable(scope: Scope, size: pl.Expr, amount: Amount) -> dict[str, Steps]:
    """For each state, what no job held of the nodes that were in it."""
    states = node_states(scope)
    marked = set(states["node"])
    rows = [
        (node.name, begin, end, amount(node))
        for begin, end, cluster in scope.eras
        for node in cluster.nodes
        if node.name in marked
    ]
    nodes = pl.DataFrame(rows, {"node": pl.String, "begin": pl.Int64, "end": pl.Int64, "has": pl.Float64}, orient="row")
    states = states.join(nodes.filter(c("has") > 0), on="node", how="semi")
    states = states.select(
        "node", "begin", "end", **{state: (c("state") == state).cast(pl.Float64) for state in _STATES}
    )
    spans = pl.concat([states, nodes, *_held_on(states, scope.jobs, size)], how="diagonal_relaxed")
    columns = c(*_STATES, "has", "held").fill_null(0)
    changes = pl.concat(spans.select("node", columns * sign, time=edge) for sign, edge in ((1, "begin"), (-1, "end")))
    # Each node's changes sum to zero, so one running sum serves all nodes.
    levels = changes.sort("node", "time").select("time", columns.cum_sum().round(6), until=c("time").shift(-1))
    state = pl.coalesce(pl.when(c(name) > 0).then(pl.lit(name)) for name in _STATES)
    levels = levels.with_columns(state=state, free=c("has") - c("held"))
    return {name: Steps.of(levels.filter(state=name), c("time"), c("until"), c("free")) for name in _STATES}


def _held_on(states: pl.DataFrame, jobs: pl.DataFrame, size: pl.Expr) -> list[pl.DataFrame]:
    """What each job `held` of each node while that was in some state. A job is taken to be spread evenly."""
    found = [states.clear().select("node", "begin", "end", held=pl.lit(0.0))]
    reach = states.sort("begin").select("node", since="begin", reach=c("end").cum_max().over("node"))
    for batch in jobs.iter_slices(_BATCH_JOBS) if states.height else ():
        runs = batch.select("node_list", begin=BEGAN, end=STOPPED, held=size).drop_nulls().filter(c("held") > 0)
        runs = runs.filter(c("end") > states["begin"].min(), c("begin") < states["end"].max())
        lists = runs["node_list"].unique()
        hosts = pl.Series("node", [list(hosts_if_valid(listed)) for listed in lists], pl.List(pl.String))
        places = pl.DataFrame([lists, hosts, hosts.list.len().alias("width")]).explode("node")
        runs = runs.join(places.join(states, on="node", how="semi"), on="node_list").sort("end")
        runs = runs.join_asof(reach, left_on="end", right_on="since", by="node", check_sortedness=False)
        found.append(runs.filter(c("reach") > c("begin")).select("node", "begin", "end", c("held") / c("width")))
    return found


def _reserved_in_part(
    scope: Scope, resource: Resource, size: pl.Expr, amount: Amount
) -> list[tuple[str, Steps, Steps]]:
    """For reservations of some cores, or of unknown nodes: the state, what they set aside and what their jobs held."""
    rows: dict[str, list[tuple[int, int, float]]] = {}
    names: dict[str, set[str]] = {}
    for reservation in _in_period(scope):
        nodes, is_whole = _nodes_of(reservation, scope)
        cpus, gpus = (sum(node.amount(name) for node in nodes) for name in ("cpus", "gpus"))
        share = reservation.cpus / cpus if cpus else 0
        # Some cores of a known node leave its GPUs to everyone. Unknown nodes are taken to be average ones.
        if resource == "gpus" and gpus and (reservation.gpus or reservation.nodes is not None):
            share = reservation.gpus / gpus
        if share and not is_whole:
            rows.setdefault(_state(reservation), []).append(
                (reservation.start, reservation.end, min(1, share) * sum(map(amount, nodes)))
            )
            names.setdefault(_state(reservation), set()).add(reservation.name)
    own = {state: pl.when(c("reservation").is_in(list(names[state]))).then(size) for state in rows}
    return [(state, _steps(rows[state]), Steps.of(scope.jobs, BEGAN, STOPPED, own[state])) for state in rows]
