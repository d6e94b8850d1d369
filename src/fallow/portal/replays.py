"""The work of a report or a what-if run, and checking what a form asks for."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fallow.api.report import study_cluster
from fallow.api.whatif import try_changes
from fallow.formats.cluster.slurm_conf import includes_files
from fallow.formats.text.files import decode
from fallow.model.errors import InputError
from fallow.model.options import Filter
from fallow.recommend.proposal import Proposal, with_keys
from fallow.recommend.whatif import WhatIf
from fallow.report.cluster.study import Study

MOST_SCENARIOS = 4
_CONFIG = "new_config"


def report_of(store: Path, where: Filter) -> Callable[[], Study]:
    return partial(study_cluster, store, where=where)


def whatif_of(
    store: Path, where: Filter, scenarios: Sequence[Mapping[str, Any]], scratch: Path
) -> Callable[[], WhatIf]:
    """Scenarios are as in a TOML file, except that `new_config` is a file's text: no request may name a file here."""
    if not 0 < len(scenarios) <= MOST_SCENARIOS:
        raise InputError(f"give from 1 to {MOST_SCENARIOS} scenarios, each with a change.")
    proposals, texts = [], []
    for nth, given in enumerate(scenarios, 1):
        options = {key.replace("-", "_"): value for key, value in given.items()}
        texts.append(text := options.pop(_CONFIG, ""))
        try:
            if not isinstance(text, str) or includes_files(decode(text.encode(errors="replace"))):
                raise InputError("new_config is the text of one file, without Include. Paste the included lines in.")
            if not (text or options.keys() - {"name"}):
                raise InputError("it changes nothing.")
            proposals.append(Proposal.from_options(options | ({_CONFIG: "slurm.conf"} if text else {})))
        except InputError as error:
            raise InputError(f"scenario {nth}: {with_keys(str(error))}") from error
    return partial(_try_changes, store, where, proposals, texts, scratch)


def _try_changes(store: Path, where: Filter, proposals: list[Proposal], texts: list[str], scratch: Path) -> WhatIf:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for nth, text in enumerate(texts):
            if text:
                (path := Path(folder, str(nth), "slurm.conf")).parent.mkdir()
                path.write_bytes(text.encode(errors="replace"))
                proposals[nth] = replace(proposals[nth], new_config=(path,))
        return try_changes(store, proposals=proposals, where=where)
