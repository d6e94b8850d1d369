"""Under which nodes' names a store has each GPU, so that no GPU's time is stored under two."""

from collections import defaultdict
from pathlib import Path

import polars as pl

from fallow.store.clusters import store_folders
from fallow.store.measurements import covered, days_of, nodes_by_gpu

# A folder of the store, and a node's name in it.
Location = tuple[Path, str]


class GpuLocations:
    def __init__(self, store: Path) -> None:
        self._store, self._days = store, dict[str, dict[str, set[Location]]]()

    def taken_elsewhere(self, location: Location, spans: pl.DataFrame) -> pl.DataFrame:
        """The time of these GPUs that is stored in other locations, with each row's `node`."""
        gpus = set(spans["gpu_uuid"])
        locations = {found for day in days_of(spans) for gpu in gpus for found in self._on(day)[gpu]} - {location}
        taken = (covered(*other, spans).drop("part").with_columns(node=pl.lit(other[1])) for other in sorted(locations))
        return pl.concat([spans.clear().with_columns(node=pl.lit("")), *taken]).filter(pl.col("gpu_uuid").is_in(gpus))

    def add(self, location: Location, spans: pl.DataFrame) -> None:
        for day in days_of(spans):
            for gpu in set(spans["gpu_uuid"]):
                self._on(day)[gpu].add(location)

    def _on(self, day: str) -> dict[str, set[Location]]:
        if day not in self._days:
            locations = defaultdict[str, set[Location]](set)
            for folder in store_folders(self._store):
                for gpu, node in nodes_by_gpu(folder, day):
                    locations[gpu].add((folder, node))
            self._days.setdefault(day, locations)
        return self._days[day]
