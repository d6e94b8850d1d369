"""Trackable resources (TRES) and generic resources (GRES)."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from fallow.model.cluster import UNTYPED, is_mig
from fallow.model.units import parse_mib


class Resources(NamedTuple):
    """A job's totals. `gpu_type` lists several types with commas."""

    nodes: int | None
    cpus: int | None
    mem_mib: int | None
    gpus: int
    gpu_type: str | None
    mig_slices: int
    shards: int


def parse_count(text: str) -> int:
    """Parses a count. Slurm writes large ones as `2K`, in powers of 1024."""
    if text.isdecimal():
        return int(text)
    count = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])", text.lower())
    if not count:
        raise ValueError(f"{text!r} is not a count")
    return round(float(count[1]) * 1024.0 ** ("kmg".index(count[2]) + 1))


@lru_cache(4096)
def parse_tres(text: str) -> Resources:
    """Parses a TRES string such as `cpu=4,gres/gpu:a100=2,gres/gpu=2,mem=16G,node=1`."""
    amounts = dict(filter(None, map(_parse_tres_item, text.lower().split(","))))
    typed = {name[9:]: count for name, count in amounts.items() if name.startswith("gres/gpu:") and count}
    mig_slices = sum(count for name, count in typed.items() if is_mig(name))
    # The untyped count already includes the typed ones.
    devices = amounts.get("gres/gpu", sum(typed.values()))
    shards = amounts.get("gres/shard", sum(n for name, n in amounts.items() if name.startswith("gres/shard:")))
    return Resources(
        nodes=amounts.get("node") or None,
        cpus=amounts.get("cpu") or None,
        mem_mib=amounts.get("mem") or None,
        gpus=max(0, devices - mig_slices),
        gpu_type=",".join(sorted(typed)) or None,
        mig_slices=mig_slices,
        shards=shards,
    )


@lru_cache(maxsize=1 << 16)
def _parse_tres_item(item: str) -> tuple[str, int] | None:
    name, equals, amount = (part.strip() for part in item.partition("="))
    if name and not equals:
        raise ValueError(f"{item!r} is not NAME=AMOUNT")
    counted = name in ("node", "cpu") or name.split(":")[0] in ("gres/gpu", "gres/shard")
    # A negative amount is Slurm's "not set".
    if not (counted or name == "mem") or amount.startswith("-"):
        return None
    return name, parse_count(amount) if counted else parse_mib(amount)


def parse_gres(text: str) -> tuple[dict[str, int], int]:
    """GPUs by type, and shards, from `gpu:a100:4(S:0-1),shard:8`."""
    gpus: Counter[str] = Counter()
    shards = 0
    for item in re.sub(r"\([^)]*\)", "", text.lower()).split(","):
        name, *rest = re.sub("^gres[/:]", "", item.strip()).replace("=", ":").split(":")
        count = parse_count(rest.pop()) if rest and re.fullmatch(r"\d+[kmg]?", rest[-1]) else 1
        if name == "gpu":
            gpus[next((part for part in rest if part not in ("", "no_consume")), UNTYPED)] += count
        elif name == "shard":
            shards += count
    return {gpu_type: count for gpu_type, count in gpus.items() if count}, shards


def gres_as_tres(text: str) -> str:
    """Converts the AllocGRES field of old Slurm versions to a TRES string."""
    gpus, shards = parse_gres(text)
    typed = [f"gres/gpu:{gpu_type}={count}" for gpu_type, count in gpus.items() if gpu_type]
    return ",".join([f"gres/gpu={sum(gpus.values())}", *typed, f"gres/shard={shards}"])
