"""A value that changes over time, such as a cluster's hardware."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")
# Before and after every real time, in Unix seconds.
ALWAYS = (-(2**40), 2**40)


@dataclass(frozen=True)
class Timeline(Generic[T]):
    """Each of `earlier` is a time in Unix seconds, and the value that held up to it. `latest` holds after the last."""

    latest: T
    earlier: tuple[tuple[int, T], ...] = ()

    @staticmethod
    def of(eras: Iterable[tuple[int, U]]) -> "Timeline[U]":
        """From each era's end and value, in order. The last era never ends, and equal neighbours are joined."""
        *earlier, (_, latest) = (list(alike)[-1] for _, alike in groupby(eras, lambda era: era[1]))
        return Timeline(latest, tuple(earlier))

    def eras(self, span: tuple[int, int] = ALWAYS) -> Iterator[tuple[int, int, T]]:
        """The start, end and value of each era in the span."""
        begin = span[0]
        for end, value in (*self.earlier, (ALWAYS[1], self.latest)):
            if begin < (end := min(end, span[1])):
                yield begin, end, value
                begin = end

    def within(self, span: tuple[int, int]) -> "Timeline[T]":
        return Timeline.of((end, value) for _, end, value in self.eras(span))

    def map(self, change: Callable[[T], U]) -> "Timeline[U]":
        return Timeline.of((end, change(value)) for _, end, value in self.eras())

    def with_era(self, span: tuple[int, int], value: T) -> "Timeline[T]":
        eras = *self.eras((ALWAYS[0], span[0])), (*span, value), *self.eras((span[1], ALWAYS[1]))
        return Timeline.of(era[1:] for era in eras)
