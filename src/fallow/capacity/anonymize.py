"""A study of capacity without the site's own names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from fallow.analysis.cluster.anonymize import without_names
from fallow.capacity.result import Capacity, Move, Option, Purchase, TypeAdvice

Named = TypeVar("Named", Move, Purchase, TypeAdvice)
_NAMES = ("gpu_type", "like", "replaced_by", "source", "target")


def renamed(result: Capacity, types: Mapping[str, str]) -> Capacity:
    def each(rows: tuple[Named, ...]) -> tuple[Named, ...]:
        return tuple(
            replace(row, **{field: types.get(name, name) for field in _NAMES if (name := getattr(row, field, None))})  # type: ignore[arg-type]
            for row in rows
        )

    def options(found: tuple[Option, ...]) -> tuple[Option, ...]:
        return tuple(replace(own, purchases=each(own.purchases), moves=each(own.moves)) for own in found)

    return replace(
        result,
        by_gpu_type=each(result.by_gpu_type),
        schedule=each(result.schedule),
        options=options(result.options),
        free_options=options(result.free_options),
        notices=tuple(map(without_names, result.notices)),
    )
