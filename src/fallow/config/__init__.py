"""Settings: defaults that a site or a user writes once."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fallow.model.errors import InputError

_Amount = Annotated[float, msgspec.Meta(ge=0)]
_Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """When a finding is made. docs/watch.md explains each."""

    least_measured_s: _Amount = 5
    idle_edge_pct: _Percent = 10
    idle_edge_s: _Amount = 30
    mostly_idle_pct: _Percent = 90
    held_memory_mib: _Amount = 1024
    few_sms_busy_pct: _Percent = 50
    few_sms_pct: _Percent = 10
    light_busy_pct: _Percent = 30
    light_memory_pct: _Percent = 25


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    store: str | None = None
    cluster: str | None = None
    timezone: str | None = None
    findings: Thresholds = msgspec.field(default_factory=Thresholds)


def load_settings() -> Settings:
    """The file that FALLOW_CONFIG names; otherwise the site's file, overridden by the user's."""
    if named := os.environ.get("FALLOW_CONFIG"):
        paths = [Path(named)]
    else:
        user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
        paths = [
            path for path in (Path("/etc/fallow/config.toml"), user_folder / "fallow/config.toml") if path.exists()
        ]
    values: dict[str, Any] = {}
    for path in paths:
        try:
            found = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            msgspec.convert(found, Settings)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise InputError(f"{path}: {error}. The settings are store, cluster, timezone and [findings].") from error
        for key in found.keys() & {"store", "cluster"}:
            found[key] = str(path.parent / Path(found[key]).expanduser())
        values |= found | {"findings": values.get("findings", {}) | found.get("findings", {})}
    return msgspec.convert(values, Settings)


def store_folder(store: Path | str | None) -> Path:
    folder = store or load_settings().store
    if not folder:
        raise InputError('no store was named. Give --store DIR, or set store = "DIR" in ~/.config/fallow/config.toml.')
    return Path(folder)
