"""Settings: defaults that a site or a user writes once."""

import os
import tomllib
from pathlib import Path

import msgspec

from fallow.model.errors import InputError


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    store: str | None = None
    cluster: str | None = None
    timezone: str | None = None


def load_settings() -> Settings:
    """The file that FALLOW_CONFIG names; otherwise the site's file, overridden by the user's."""
    if named := os.environ.get("FALLOW_CONFIG"):
        paths = [Path(named)]
    else:
        user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
        paths = [
            path for path in (Path("/etc/fallow/config.toml"), user_folder / "fallow/config.toml") if path.exists()
        ]
    values: dict[str, str] = {}
    for path in paths:
        try:
            found = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            msgspec.convert(found, Settings)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise InputError(f"{path}: {error}. The settings are store, cluster and timezone.") from error
        for key in found.keys() & {"store", "cluster"}:
            found[key] = str(path.parent / Path(found[key]).expanduser())
        values |= found
    return Settings(**values)
