"""A what-if question: the changes that someone names, on the command line or in a TOML file."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fallow.formats.text.files import read_text
from fallow.model.errors import InputError
from fallow.model.input_guards import decode_toml
from fallow.model.units import DAY, MINUTE, listed, parse_duration
from fallow.replay.changes.max_time import RESTART_COST_S
from fallow.replay.changes.right_size import REQUESTS, Request
from fallow.replay.changes.short_partition import NODES_PCT
from fallow.replay.sharing.plan import SharingPlan

MOST_SCENARIOS = 50
_MOST_GPUS, _LONGEST_S = 100_000, 3650 * DAY
_EXAMPLE = 'Each scenario is a table, as in: [[scenario]] name = "Two days", max_time = "2d"'


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """Changes to replay together. docs/whatif.md describes each. `load_pct` and `add_gpus` are negative for less."""

    name: str | None = None
    new_config: tuple[Path | str, ...] = ()
    add_gpus: Mapping[str, int] = field(default_factory=dict)
    load_pct: float | None = None
    max_time_s: int | None = None
    restart_cost_s: int = RESTART_COST_S
    user_cap: int | None = None
    short_partition_s: int | None = None
    short_nodes_pct: int = NODES_PCT
    preemptible: tuple[str, ...] = ()
    backlog_pct: float | None = None
    cancel_idle_s: int | None = None
    right_size_pct: float | None = None
    right_size_only: tuple[Request, ...] = REQUESTS
    share: SharingPlan | None = None

    def __post_init__(self) -> None:
        times = {
            "max-time": self.max_time_s,
            "short-partition": self.short_partition_s,
            "cancel-idle": self.cancel_idle_s,
        }
        shares = {"right-size": self.right_size_pct, "backlog-pct": self.backlog_pct}
        ranges: list[tuple[str, float | None, float, float, str]] = [
            *((option, value, MINUTE, _LONGEST_S, "1 minute to 10 years") for option, value in times.items()),
            *((option, value, 1, 100, "1 to 100 percent") for option, value in shares.items()),
            *(
                ("add-gpus", abs(gpus), 0, _MOST_GPUS, f"at most {_MOST_GPUS:,} GPUs")
                for gpus in self.add_gpus.values()
            ),
            ("load-pct", self.load_pct, -90, 400, "-90 to 400 percent more than today"),
            ("short-nodes-pct", self.short_nodes_pct, 1, 50, "1 to 50 percent"),
            ("user-cap", self.user_cap, 1, 2**31, "a number from 1 up"),
            ("restart-cost", self.restart_cost_s, 0, (self.max_time_s or _LONGEST_S) / 2, "at most half of --max-time"),
        ]
        for option, value, least, most, words in ranges:
            if value is not None and not least <= value <= most:
                raise InputError(f"--{option} takes {words}.")
        if not self.right_size_only or set(self.right_size_only) - set(REQUESTS):
            raise InputError(f"--right-size-only takes some of {listed(REQUESTS)}.")

    @staticmethod
    def from_options(options: Mapping[str, Any], folder: Path = Path()) -> "Proposal":
        """From values as people write them, by the options' names. Files are relative to `folder`."""
        values: dict[str, Any] = {}
        for key, given in options.items():
            option = key.replace("_", "-")
            if option not in _OPTIONS:
                raise InputError(f"there is no change {key!r}. The names are {listed([*_OPTIONS]).replace('-', '_')}.")
            name, parse = _OPTIONS[option]
            try:
                values[name] = parse(given)
            except ValueError as error:
                raise InputError(f"--{option}: {error}.") from error
        named = {key.replace("_", "-") for key in options}
        for option, needed in _QUALIFIES.items():
            if option in named and named.isdisjoint(needed):
                raise InputError(f"--{option} has no effect without --{needed[0]}.")
        nodes_pct = values.pop("share_nodes_pct", 100)
        values["share"] = SharingPlan.named(values["share"], nodes_pct) if "share" in values else None
        values["new_config"] = tuple(folder / file for file in values.get("new_config", ()))
        if "restart_cost_s" not in values and "max_time_s" in values:
            values["restart_cost_s"] = min(RESTART_COST_S, values["max_time_s"] // 2)
        return Proposal(**values)


def read_proposals(path: Path | str) -> list[Proposal]:
    """The scenarios of a TOML file."""
    try:
        found = decode_toml(read_text(path))
    except ValueError as error:
        raise InputError(f"{path}: {error}. {_EXAMPLE}") from error
    tables = found.get("scenario")
    if found.keys() != {"scenario"} or not isinstance(tables, list) or not all(isinstance(own, dict) for own in tables):
        raise InputError(f"{path} must hold [[scenario]] tables, and nothing else. {_EXAMPLE}")
    if not 0 < len(tables) <= MOST_SCENARIOS:
        raise InputError(f"{path} has {len(tables):,} scenarios. Give from 1 to {MOST_SCENARIOS}.")
    proposals = []
    for nth, table in enumerate(tables, 1):
        try:
            proposals.append(Proposal.from_options(table, Path(path).parent))
        except InputError as error:
            raise InputError(f"{path}, scenario {nth}: {with_keys(str(error))}") from error
    return proposals


def with_keys(message: str) -> str:
    """A message about options, for someone who gave them as keys: `--max-time` becomes `max_time`."""
    return re.sub(r"--([a-z-]+)", lambda option: option[1].replace("-", "_"), message)


def _number(given: object) -> float:
    text = str(given).strip().removesuffix("%").replace("−", "-")
    if not re.fullmatch(r"[+-]?[0-9]{1,12}(\.[0-9]*)?", text):
        raise ValueError(f"{given!r} is not a number")
    return float(text)


def _whole(given: object) -> int:
    if not (number := _number(given)).is_integer():
        raise ValueError(f"{given!r} is not a whole number")
    return int(number)


def _seconds(given: object) -> int:
    return round(parse_duration(str(given)))


def _limit(given: object) -> int:
    """Slurm rounds a time limit up to whole minutes."""
    return math.ceil(_seconds(given) / MINUTE) * MINUTE


def _each(given: object) -> list[str]:
    return [str(item) for item in given] if isinstance(given, list | tuple) else [str(given)]


def _names(given: object) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for item in _each(given) for name in item.split(",") if name.strip()))
    if not names:
        raise ValueError("it names nothing")
    return names


def _gpus(given: object) -> dict[str, int]:
    pairs = given.items() if isinstance(given, dict) else (item.rpartition("=")[::2] for item in _names(given))
    found: dict[str, int] = {}
    for gpu_type, count in pairs:
        if (name := gpu_type.strip().lower()) in found:
            raise ValueError(f"{name or 'a number'} is given twice")
        try:
            found[name] = _whole(count)
        except ValueError as error:
            raise ValueError(f"{error}. Write TYPE=N, as in h100=16") from error
    return found


# Each option's field, and its reader.
_OPTIONS: Mapping[str, tuple[str, Callable[[object], object]]] = {
    "name": ("name", str),
    "new-config": ("new_config", _each),
    "add-gpus": ("add_gpus", _gpus),
    "load-pct": ("load_pct", _number),
    "max-time": ("max_time_s", _limit),
    "restart-cost": ("restart_cost_s", _seconds),
    "user-cap": ("user_cap", _whole),
    "short-partition": ("short_partition_s", _limit),
    "short-nodes-pct": ("short_nodes_pct", _whole),
    "preemptible": ("preemptible", _names),
    "backlog-pct": ("backlog_pct", _number),
    "cancel-idle": ("cancel_idle_s", _seconds),
    "right-size": ("right_size_pct", _number),
    "right-size-only": ("right_size_only", _names),
    "share": ("share", str),
    "share-nodes-pct": ("share_nodes_pct", _whole),
}
_QUALIFIES = {
    "restart-cost": ("max-time", "new-config"),
    "short-nodes-pct": ("short-partition",),
    "right-size-only": ("right-size",),
    "share-nodes-pct": ("share",),
}
