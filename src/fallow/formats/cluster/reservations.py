"""Reservations, from `sacctmgr -P show reservation`."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from fallow.formats.cluster.sacctmgr import listed_rows
from fallow.model.errors import InputError
from fallow.model.reservation import Reservation
from fallow.model.timeline import ALWAYS
from fallow.slurm.hostlist import expand_hosts
from fallow.slurm.tres import parse_tres


def read_reservations(
    text: str, path: Path, zone: ZoneInfo, cluster_name: str | None, scontrol_text: str = ""
) -> Iterator[Reservation]:
    """One cluster's reservations. sacctmgr's default columns lack nodes and flags, which scontrol has until the end."""
    records = re.split(r"(?m)^ReservationName=", scontrol_text)[1:]
    shown = {(record.split() or [""])[0]: dict(re.findall(r"\s(Nodes|Flags)=(\S*)", record)) for record in records}
    for number, row in listed_rows(text, path):
        if cluster_name and row.get("cluster", cluster_name).lower() != cluster_name:
            continue
        more = shown.get(row["name"], {})
        nodes, flags = row.get("nodename", more.get("Nodes")), row.get("flags", more.get("Flags"))
        try:
            held = parse_tres(row.get("tres", ""))
            yield Reservation(
                row["name"],
                *(seconds_of(row["start"], zone), seconds_of(row["end"], zone), held.cpus or 0, held.gpus),
                nodes=None if nodes is None else expand_hosts(nodes.replace("(null)", "")),
                flags=None if flags is None else tuple(flags.upper().split(",")),
            )
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from error


def seconds_of(text: str, zone: ZoneInfo) -> int:
    """A time as sacctmgr prints it. An unknown one has not come yet."""
    if text.isdecimal():
        return min(int(text), ALWAYS[1])
    return ALWAYS[1] if text == "Unknown" else int(datetime.fromisoformat(text).replace(tzinfo=zone).timestamp())
