"""Settings: defaults that a site or a user writes once."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fallow.config.notifying import Notifying
from fallow.config.portal import PortalSettings
from fallow.model.errors import InputError
from fallow.model.input_guards import decode_toml
from fallow.model.units import HOUR, YEAR
from fallow.system.text import as_text

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The thresholds at which a finding is reported. docs/findings.md explains each."""

    least_measured_s: _Amount = 5
    idle_edge_pct: _Percent = 10
    idle_edge_s: _Amount = 30
    mostly_idle_pct: _Percent = 90
    held_memory_mib: _Amount = 1024
    few_sms_busy_pct: _Percent = 50
    few_sms_pct: Annotated[float, msgspec.Meta(ge=0, le=10)] = 10
    light_busy_pct: _Percent = 30
    light_memory_pct: _Percent = 25
    least_accounted_s: _Amount = 600
    least_stall_pct: _Percent = 3
    stall_depth_pct: _Percent = 60
    starved_pct: _Percent = 50
    lag_pct: _Percent = 10
    throttled_pct: _Percent = 10
    long_limit_pct: _Percent = 25
    long_limit_s: _Amount = 3600
    gpu_needs_pct: _Percent = 50


class Costs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The prices of idle hours and hardware. `idle_power_w` is used only where no power was measured."""

    currency: Annotated[str, msgspec.Meta(max_length=10)] = "USD"
    per_kwh: _Amount = 0.15
    per_gpu_hour: _Amount = 1.0
    idle_power_w: _Amount | None = None
    lifetime_years: Annotated[float, msgspec.Meta(gt=0, le=100)] = 5
    staff_pct: _Amount = 10
    pue: Annotated[float, msgspec.Meta(ge=1, le=10)] = 1.4

    def owning_a_year(self, price: float) -> float:
        return price * (1 / self.lifetime_years + self.staff_pct / 100)

    def power_a_year(self, watts: float) -> float:
        return watts / 1000 * self.pue * self.per_kwh * YEAR / HOUR


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    store: str | None = None
    cluster: str | None = None
    timezone: str | None = None
    pairs: str | None = None
    findings: Thresholds = msgspec.field(default_factory=Thresholds)
    costs: Costs = msgspec.field(default_factory=Costs)
    notify: Notifying = msgspec.field(default_factory=Notifying)
    portal: PortalSettings = msgspec.field(default_factory=PortalSettings)

    def store_folder(self, named: Path | str | None) -> Path:
        if not (folder := named or self.store):
            raise InputError(
                'no store was named. Give --store DIR, or set store = "DIR" in ~/.config/fallow/config.toml.'
            )
        return Path(folder)


_TABLES = ("findings", "costs", "notify", "portal")


def load_settings() -> Settings:
    """Reads the file that FALLOW_CONFIG names, or else the site's file overridden by the user's."""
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
            found = decode_toml(as_text(path.read_bytes()))
            msgspec.convert(found, Settings)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            known = "The settings are store, cluster, timezone, pairs, [findings], [costs], [notify] and [portal]."
            raise InputError(f"{path}: {error}. {known}") from error
        for table, keys in ((found, {"store", "cluster", "pairs"}), (found.get("notify", {}), set(Notifying.PATHS))):
            table |= {key: str(path.parent / Path(table[key]).expanduser()) for key in table.keys() & keys}
        values |= found | {name: values.get(name, {}) | found.get(name, {}) for name in _TABLES}
    return msgspec.convert(values, Settings)
