"""The settings of an installed fallow.lua. A collection keeps them as one record in scontrol's notation."""

import re
from pathlib import Path

from fallow.model.errors import InputError
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.site import SubmitModule

OPENER = "FallowModule"
_KEPT = ("predictor", "head_start", "large_s", "short_s", "node_cpus", "node_gpus", "partitions")


def is_module(text: str) -> bool:
    return "fallow-table.tsv" in text and re.search(r"(?m)^local settings = \{", text) is not None


def module_listing(lua: str, since: int = 0) -> str:
    """The record for a module's text, last changed at `since`. The text is only read, never run."""
    if not (block := re.search(r"(?ms)^local settings = \{(.*?)^\}", lua)):
        return ""
    pairs = re.findall(r"""(\w+)\s*=\s*["']?([^\s"']+?)(?:["']|,)(?=[\s,}])""", re.sub(r"--.*", "", block[1]))
    pairs = [(key, re.sub(r"\\([0-9]{3})", lambda code: chr(int(code[1])), value)) for key, value in pairs]
    pools = ",".join(value for key, value in pairs if key == "nodes" and not value.isdecimal())
    kept = {key: value for key, value in pairs if key in _KEPT and value != "nil"} | {"short_nodes": pools}
    mode = "apply" if dict(pairs).get("mode") == "apply" else "log"
    return " ".join([f"{OPENER}={mode}", f"since={since}", *(f"{key}={value}" for key, value in kept.items())]) + "\n"


def read_module(listing: str, path: Path) -> SubmitModule | None:
    """None if there is no module, or if it only logs."""
    given = dict(re.findall(r"(\w+)=(\S+)", listing))
    if given.get(OPENER) != "apply":
        return None
    whole = {key: given[key] for key in ("since", "head_start", "short_s", "node_cpus", "node_gpus") if key in given}
    if wrong := [key for key, value in whole.items() if not re.fullmatch("[0-9]{1,12}", value)]:
        raise InputError(f"{path}: the submit module's {wrong[0]} is not a whole number.")
    try:
        module = SubmitModule(
            predictor=given.get("predictor", "limit"),
            large_s=float(given.get("large_s", 1)),
            short_nodes=expand_hosts(given.get("short_nodes", "")),
            partitions=tuple(filter(None, given.get("partitions", "").split(","))),
            **{key: int(value) for key, value in whole.items()},
        )
    except ValueError as error:
        raise InputError(f"{path}: the submit module's large_s or short_nodes cannot be read.") from error
    if module.predictor not in ("limit", "last-two", "learned") or not module.large_s > 0:
        raise InputError(f"{path}: the submit module needs a known predictor, and a large_s above 0.")
    return module
