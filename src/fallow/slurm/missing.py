"""Settings that were not given, each with the command that supplies it."""

from collections.abc import Iterator
from dataclasses import dataclass

from fallow.slurm import listings
from fallow.slurm.site import Site


@dataclass(frozen=True)
class Missing:
    """A missing setting. Run `command` on the cluster, and pass its result to Fallow with `option`."""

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


def in_order(site: Site, needed: set[Missing]) -> tuple[Missing, ...]:
    """The `needed` items in a fixed order. If the configuration is incomplete, every absent listing is added."""
    if not site.is_complete:
        needed = needed | {CONFIG, *unlisted(site, qos=("name",), associations=("account",), partitions=True)}
    # scontrol's output has the version.
    needed = needed - {VERSION} if CONFIG in needed else needed
    order = (CONFIG, SLURM_CONF, VERSION, NODES, PARTITIONS, QOS, ASSOCIATIONS)
    return tuple(found for found in order if found in needed)


def unlisted(
    site: Site, *, qos: tuple[str, ...] = (), associations: tuple[str, ...] = (), partitions: bool = False
) -> Iterator[Missing]:
    """Yields each listing that was not given, or that lacks one of the named columns."""
    latest = {(found.account, found.user): found for found in site.associations}
    for listing, columns, rows in ((QOS, qos, site.qos), (ASSOCIATIONS, associations, latest)):
        if columns and not (rows and all(set(columns) <= row.listed.keys() for row in rows.values())):
            yield listing
    if partitions and not site.partitions:
        yield PARTITIONS
