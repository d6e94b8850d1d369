"""All that a command was told about what to read, as one value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from fallow.config import Settings, load_settings
from fallow.formats.text.files import read_text
from fallow.model.errors import InputError
from fallow.model.options import ClusterOptions, Filter, ReadOptions, SlurmOptions
from fallow.model.units import time_zone

Source = Path | str
# None stands for the configured store, or else live Slurm.
Sources = Source | Sequence[Source] | None


@dataclass(frozen=True)
class Inputs:
    """A command's sources, options and settings. `fixed_time`, if given, replaces the clock."""

    sources: tuple[Source, ...]
    cluster: ClusterOptions
    slurm: SlurmOptions
    where: Filter
    reading: ReadOptions
    settings: Settings
    fixed_time: datetime | None

    @staticmethod
    def of(
        sources: Sources = None,
        *,
        cluster: ClusterOptions | None = None,
        slurm: SlurmOptions | None = None,
        where: Filter | None = None,
        reading: ReadOptions | None = None,
        now: datetime | None = None,
    ) -> "Inputs":
        """Builds the inputs from a public function's arguments, and loads the settings once for all later steps."""
        if sources is not None and not sources:
            raise InputError("the list of sources is empty.")
        settings, reading = load_settings(), reading or ReadOptions()
        version = reading.slurm_version or (slurm.version if slurm else None)
        reading = replace(reading, timezone=reading.timezone or settings.timezone, slurm_version=version)
        if reading.timezone:
            time_zone(reading.timezone)
        listed = (sources,) if isinstance(sources, str | Path) else tuple(sources or ())
        return Inputs(
            listed, cluster or ClusterOptions(), slurm or SlurmOptions(), where or Filter(), reading, settings, now
        )

    @cached_property
    def listings(self) -> dict[Path, str]:
        """The texts of Slurm's configuration files. They are read once, because one may be a pipe."""
        return {Path(file): read_text(file) for file in self.slurm.files}

    def now(self) -> datetime:
        return self.fixed_time or datetime.now(UTC)
