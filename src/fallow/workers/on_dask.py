"""A pool on a Dask cluster."""

import logging
import pickle
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

import polars as pl
import zstandard
from distributed import Client, Future, KilledWorker
from distributed.client import FutureCancelledError

from fallow import __version__
from fallow.model.errors import FallowError, InputError
from fallow.model.progress import report_progress
from fallow.workers.pool import NO_DEADLINE, Check, Item, OutOfTimeError, Result, Shared, WorkerPool

_CONNECT_S, _LOOK_S = 10, 1.0
# These must match on both sides, so that each reads the other's pickles and computes alike.
_VERSIONS = {"fallow": __version__, "polars": pl.__version__}
_SAME = f"The scheduler and every worker need Fallow {__version__} and Polars {pl.__version__}."


class DaskPool(WorkerPool):
    """`without_workers` is called about once a second while the cluster has none, and may raise to give up."""

    def __init__(self, client: Client, without_workers: Callable[[], None] = lambda: None) -> None:
        self._client, self._without_workers = client, without_workers
        self._sent: tuple[object, Future] | None = None

    def wait_for_a_worker(self) -> None:
        with self._explained():
            while not self._has_workers():
                time.sleep(_LOOK_S / 4)
            found = self._client.get_versions(packages=list(_VERSIONS))
        for name, facts in {"the scheduler": found["scheduler"], **found["workers"]}.items():
            _check_versions(name, facts["packages"])

    def map(
        self,
        function: Callable[[Shared, Item, Check], Result],
        shared: Shared,
        items: Sequence[Item],
        *,
        deadline: float = NO_DEADLINE,
        most_threads: int = 1,
    ) -> Iterator[tuple[int, Result]]:
        if not items or time.monotonic() > deadline:
            return
        ended: SimpleQueue[Future] = SimpleQueue()
        waiting: dict[Future, int] = {}
        with self._explained():
            try:
                sent, until = self._send(shared), time.time() + deadline - time.monotonic()
                for nth, item in enumerate(items):
                    key = f"{function.__name__.strip('_')}-{secrets.token_hex(8)}"
                    future = self._client.submit(_run, _VERSIONS, function, sent, _Packed(item), until, key=key)
                    waiting[future] = nth
                    future.add_done_callback(ended.put)
                while waiting and (left_s := deadline - time.monotonic()) > 0:
                    try:
                        future = ended.get(timeout=min(_LOOK_S, left_s))
                    except Empty:
                        self._has_workers()
                        continue
                    with suppress(OutOfTimeError):
                        yield waiting.pop(future), self._result(future, deadline)
                    future.release()
            finally:
                for future in waiting:
                    future.release()

    def _result(self, future: Future, deadline: float) -> Any:
        """Fetch a result. One lost with its worker is recomputed. Each try waits longer, for large results."""
        for looks in count(1):
            try:
                return future.result(timeout=looks * _LOOK_S)
            except TimeoutError:
                if future.status == "error":
                    raise
            self._has_workers()
            if time.monotonic() > deadline:
                break
        raise OutOfTimeError

    def _send(self, shared: object) -> Future:
        """Send the shared inputs once, as a task's result. Scattered data would be lost with its workers."""
        if self._sent is None or self._sent[0] is not shared:
            self._sent = shared, self._client.submit(_same, _Packed(shared), key=f"inputs-{secrets.token_hex(8)}")
        return self._sent[1]

    def _has_workers(self) -> bool:
        if self._client.status != "running":
            raise ConnectionError
        if self._client.nthreads():
            return True
        report_progress("Waiting for a Dask worker")
        self._without_workers()
        return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise FallowError("several Dask workers died on the same task. Give them more memory or time.") from error
        except (FutureCancelledError, ConnectionError, TimeoutError) as error:
            raise FallowError("the Dask scheduler went away. Run the command again.") from error
        except ImportError as error:
            raise InputError(f"a Dask worker lacks a package ({error}). {_SAME}") from error


class _Packed:
    """A value that stays pickled until a task needs it, so that Dask neither scans it nor holds it unpacked."""

    def __init__(self, value: object) -> None:
        self._bytes = zstandard.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1)

    def __getstate__(self) -> dict[str, bytes]:
        return {"_bytes": self._bytes}

    @cached_property
    def value(self) -> Any:
        return pickle.loads(zstandard.decompress(self._bytes))


def _same(packed: _Packed) -> _Packed:
    return packed


def _run(
    versions: dict[str, str], function: Callable[..., Result], shared: _Packed, item: _Packed, until: float
) -> Result:
    """Run one item on a worker. `until`, in Unix time, only saves work: the client enforces the deadline."""

    def check() -> None:
        if time.time() > until:
            raise OutOfTimeError

    if versions != _VERSIONS:
        raise InputError(f"a Dask worker has {_named(_VERSIONS)}, but this machine has {_named(versions)}.")
    check()
    return function(shared.value, item.value, check)


def _check_versions(name: str, packages: dict[str, str | None]) -> None:
    if (found := {package: packages.get(package) for package in _VERSIONS}) != _VERSIONS:
        raise InputError(f"on Dask, {name} has {_named(found)}. {_SAME}")


def _named(versions: Any) -> str:
    return " and ".join(f"{name} {version}" if version else f"no {name}" for name, version in versions.items())


@contextmanager
def quietly() -> Iterator[None]:
    """Silence Dask, which logs each lost worker with a traceback. What matters reaches the user as an error."""
    loggers = [logging.getLogger(name) for name in ("distributed", "dask_jobqueue", "tornado", "asyncio")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL + 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"distributed\b")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def connected(address: str) -> Iterator[DaskPool]:
    with quietly():
        try:
            client = Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            advice = "Give the address that `dask scheduler` prints, such as tcp://login1:8786."
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}. {advice}") from error
        try:
            pool = DaskPool(client)
            pool.wait_for_a_worker()
            yield pool
        finally:
            client.close()
