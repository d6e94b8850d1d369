"""Files that describe a cluster, given in place of a job log. The error names the option that takes them."""

from fallow.formats.base import SNIFFED_BYTES, File, Format
from fallow.formats.cluster.description import describes_nodes
from fallow.formats.cluster.sacctmgr import is_listing
from fallow.formats.cluster.slurm_settings import is_settings
from fallow.formats.text.files import decode
from fallow.model.errors import InputError
from fallow.model.jobs.history import History


def _is_about_cluster(file: File) -> bool:
    head = decode(file.lines[:SNIFFED_BYTES])
    return describes_nodes(head) or is_listing(head) or (is_settings(head) and "|" not in head)


def _refuse(file: File) -> History:
    if describes_nodes(decode(file.lines[:SNIFFED_BYTES])):
        raise InputError(f"{file.name} describes nodes, not jobs. Give it as --cluster {file.name}.")
    raise InputError(
        f"{file.name} holds Slurm's configuration, not jobs. Give it as --slurm-config {file.name}, to each command "
        "that needs it. A store keeps the configuration only from `fallow collect` or live Slurm."
    )


FORMAT = Format(900, _is_about_cluster, _refuse)
