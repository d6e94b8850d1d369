"""Collections of a made-up cluster, in the words that Slurm 22.05 uses."""

from datetime import UTC, datetime

from fallow.formats import collection
from helpers.support import T0

CPUS = 32


def table(header, rows):
    return "".join("|".join(map(str, cells)) + "\n" for cells in (header, *rows)).encode()


def node_lines(nodes):
    """`nodes` has each node's GPUs, as a number or in Slurm's notation."""
    gres = {name: f"gpu:{gpus}" if gpus else "(null)" for name, gpus in nodes.items()}
    return "".join(f"NodeName={name} CPUTot={CPUS}\n   Gres={gres[name]}\n   Partitions=gpu\n" for name in nodes)


def write_collection(path, since, until, rows, nodes, *, down=(), reservations=(), sizes=(), name="lab", more=None):
    """Times count from T0, and an end of None has not come.

    `down` has (node, start, end), `reservations` (name, flags, nodes, CPUs, start, end) and
    `sizes` (start, end, nodes).
    """

    def at(moment):
        return "Unknown" if moment is None else T0 + moment

    def totals(own):
        return ",".join(own), f"cpu={CPUS * len(own)},gres/gpu={sum(own.values())},node={len(own)}"

    files = {
        collection.JOBS: table(rows[0], (row.values() for row in rows)) if rows else b"",
        collection.CONFIG: f"ClusterName = {name}\n".encode(),
        collection.NODES: node_lines(nodes).encode(),
        collection.EVENTS: table(
            ("NodeName", "TimeStart", "TimeEnd", "State", "Reason"),
            ((node, at(start), at(end), "DOWN", "fan") for node, start, end in down),
        ),
        collection.RESERVATIONS: table(
            ("Cluster", "Name", "Flags", "NodeName", "Assocs", "TRES", "TimeStart", "TimeEnd"),
            (
                (name, own, flags, hosts, 2, f"cpu={cpus}", at(a), at(b))
                for own, flags, hosts, cpus, a, b in reservations
            ),
        ),
        collection.SIZES: table(
            ("TimeStart", "TimeEnd", "Cluster Nodes", "TRES"), ((at(a), at(b), *totals(own)) for a, b, own in sizes)
        ),
    }
    moments = (datetime.fromtimestamp(T0 + moment, UTC) for moment in (until, since, until))
    with path.open("wb") as stream:
        collection.write_collection(stream, collection.Manifest(*moments, ()), files | (more or {}))
    return path
