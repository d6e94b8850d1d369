"""Settings that were not given, each with the command that supplies it."""

from dataclasses import dataclass

from fallow.slurm import listings


@dataclass(frozen=True)
class Missing:
    """`command` runs on the cluster, and `option` then gives its result to Fallow."""

    what: str
    command: str
    option: str


def _listing(what: str, command: tuple[str, ...], file: str, option: str = "--slurm-config") -> Missing:
    return Missing(what, f"{' '.join(command)} > {file}", f"{option} {file}")


CONFIG = _listing("the whole configuration", listings.CONFIG, "config.txt")
PARTITIONS = _listing("the partitions", listings.PARTITIONS, "partitions.txt")
NODES = _listing("the nodes", listings.NODES, "nodes.txt", "--cluster")
QOS = _listing("the settings of each QOS", listings.QOS, "qos.txt")
ASSOCIATIONS = _listing("the associations of every cluster", listings.ASSOCIATIONS, "assoc.txt")
VERSION = Missing("Slurm's exact version", "sinfo --version", "--slurm-version VERSION")
SLURM_CONF = Missing(
    "slurm.conf itself, since scontrol hides a part of it", "cp /etc/slurm/slurm.conf .", "--slurm-config slurm.conf"
)
REAL_NAMES = Missing(
    "the site's real names, which an anonymised source lacks", "fallow collect --out history.zip", "history.zip"
)
