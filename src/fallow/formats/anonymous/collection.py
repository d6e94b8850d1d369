"""Anonymising a collection. A file that is not named here is dropped."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from fallow.formats import collection
from fallow.formats.anonymous import settings
from fallow.formats.anonymous.jobs import anonymous_jobs
from fallow.formats.collection import JOBS, NODES, Manifest
from fallow.formats.text.files import decode
from fallow.model.jobs.history import ANONYMIZED
from fallow.model.notices import Notice
from fallow.slurm.aliases import Aliases

_REWRITERS: dict[str, Callable[[str, Aliases], str]] = {
    collection.CONFIG: settings.anonymous_config,
    NODES: settings.anonymous_nodes,
    collection.PARTITIONS: settings.anonymous_partitions,
    collection.OPEN_RESERVATIONS: settings.anonymous_reservations,
    collection.QOS: partial(settings.anonymous_listing, of_qos=True),
    collection.ASSOCIATIONS: settings.anonymous_listing,
    collection.RESERVATIONS: settings.anonymous_listing,
    collection.EVENTS: settings.anonymous_listing,
    collection.SIZES: settings.anonymous_listing,
    collection.SHARES: settings.anonymous_listing,
    collection.MODULE: settings.anonymous_module,
}
_EXPLANATION = b"The names in this collection are aliases, so nothing in it can be put into the site's Slurm.\n"


def anonymous_collection(manifest: Manifest, files: Mapping[str, bytes]) -> tuple[Manifest, dict[str, bytes]]:
    aliases, notices, written = Aliases(), manifest.notices, {ANONYMIZED: _EXPLANATION}
    texts = {name: decode(files[name]) for name in _REWRITERS if name in files}
    # Nodes are numbered in Slurm's order, because that is the order in which jobs are placed on them.
    aliases.number_first("node", re.findall(r"(?m)^NodeName=(\S+)", texts.get(NODES, "")))
    if files.get(JOBS, b"").strip():
        written[JOBS], rejected = anonymous_jobs(files[JOBS], aliases)
        notices += rejected
    written |= {name: _REWRITERS[name](text, aliases).encode() for name, text in texts.items()}
    nameless = tuple(Notice(notice.level, notice.text) for notice in notices)
    return msgspec.structs.replace(manifest, notices=nameless), {name: data for name, data in written.items() if data}
