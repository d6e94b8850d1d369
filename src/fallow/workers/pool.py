"""Running one function on many items, with a deadline."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from fallow.model.progress import report_progress

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")
NO_DEADLINE = float("inf")
# Long work calls this now and then. It raises OutOfTimeError once the result is no longer wanted.
Check = Callable[[], None]


class OutOfTimeError(Exception):
    pass


class WorkerPool:
    """Runs items on this machine's threads. Its subclass `DaskPool` runs them on a cluster."""

    def map(
        self,
        function: Callable[[Shared, Item, Check], Result],
        shared: Shared,
        items: Sequence[Item],
        *,
        deadline: float = NO_DEADLINE,
        most_threads: int = 1,
    ) -> Iterator[tuple[int, Result]]:
        """Yield each item's index and result, as they come. An item may run twice, and must give the same result.

        Items that have not ended by `deadline`, a reading of time.monotonic, are left out. `most_threads` is how many
        items this process has the memory for.
        """

        def check() -> None:
            if time.monotonic() > deadline:
                raise OutOfTimeError

        def run(nth: int) -> list[tuple[int, Result]]:
            try:
                check()
                return [(nth, function(shared, items[nth], check))]
            except OutOfTimeError:
                return []

        threads = min(len(os.sched_getaffinity(0)), most_threads, len(items))
        if threads <= 1:
            yield from (found for nth in range(len(items)) for found in run(nth))
            return
        with ThreadPoolExecutor(threads) as executor:
            try:
                for future in as_completed([executor.submit(run, nth) for nth in range(len(items))]):
                    yield from future.result()
            finally:
                # On Ctrl-C or an error, the other threads must stop too.
                deadline = 0


LOCAL = WorkerPool()


def in_order(
    pool: WorkerPool,
    function: Callable[[Shared, Item, Check], Result],
    shared: Shared,
    items: Sequence[Item],
    task: str,
) -> list[Result]:
    """All results in the items' order, with progress under the name `task`."""
    results: dict[int, Result] = {}
    for nth, result in pool.map(function, shared, items):
        results[nth] = result
        report_progress(task, len(results) / len(items))
    return [results[nth] for nth in range(len(items))]
