"""The process that calls the GPU library. It touches no file, and ends when its standard input does."""

import mmap
import os
import select
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from fallow.model.devices import METRICS
from fallow.model.frames import framed
from fallow.model.records import NS, Checkup, Client, Clients, Ticks
from fallow.monitor.messages import NO_CARD, SLOW_INTERVAL_MS, Failed, Found, SamplerOptions, Sampling
from fallow.probes.base import Library, Reader
from fallow.probes.gpus import open_library

_LOOK_AGAIN_NS = 60 * NS
_ORDERS = 0


def next_due(due_ns: int, began_ns: int, now_ns: int, interval_ns: int) -> int:
    """The next time on the grid. One that is past, or too soon after a late tick, is skipped and never made up for:
    counters that are read twice in 50 ms give zeros."""
    earliest = max(now_ns, began_ns + interval_ns * 3 // 4)
    return due_ns + max(1, -((due_ns - earliest) // interval_ns)) * interval_ns


class _Loop:
    def __init__(self, options: SamplerOptions, out: int, board: mmap.mmap) -> None:
        self.options, self.out, self.board = options, out, board
        self.library: Library | None = None
        self.readers: list[tuple[int, Reader]] = []
        self.times: list[int] = []
        self.values: list[float] = []
        self.outbox: list[msgspec.Struct] = []

    def run(self) -> None:
        self.library, declined = open_library(self.options.probes, self.touch)
        readers = self.library.readers if self.library else []
        self.touch(NO_CARD)
        self.send(Found(tuple(reader.device for reader in readers), declined))
        while orders := _read_orders():
            wanted = msgspec.json.decode(orders[-1], type=set[str])
            self.readers = [(r.device.index or 0, r) for r in readers if r.device.uuid in wanted]
            self.send(Sampling(tuple(reader.device for _, reader in self.readers)))
            if not self.sample():
                break

    def sample(self) -> bool:
        """Until there are new orders (True), or until the devices have changed and a new sampler must find them."""
        interval_ms = self.options.interval_ms if self.readers else 1000
        interval_ns, ticks_a_frame = interval_ms * 1_000_000, 1000 // interval_ms
        clients_every = ticks_a_frame * max(1, self.options.clients_interval_ms // 1000)
        slow_every = SLOW_INTERVAL_MS // interval_ms
        board, times, values, clock = self.board, self.times, self.values, time.monotonic_ns
        reads: list[tuple[int, Callable[[], tuple[float, ...]]]] = [(card, r.read) for card, r in self.readers]
        # The first reading only opens the window of the second.
        due = clock() + interval_ns
        for card, read in reads:
            board[0] = card
            read()
        self.list_clients()
        self.flush()
        look_again, tick, orders = due + _LOOK_AGAIN_NS, 0, [_ORDERS]
        while not select.select(orders, (), (), max(0, due - clock()) / NS)[0]:
            began = clock()
            times.append(began)
            for card, read in reads:
                board[0] = card
                values += read()
            tick += 1
            # Slow work follows the readings, so that it delays none of them.
            if not tick % slow_every:
                self.read_slow()
            if not tick % clients_every:
                self.list_clients()
            board[0] = NO_CARD
            if not tick % ticks_a_frame:
                self.flush()
                if began > look_again:
                    if self.outdated():
                        return False
                    look_again = began + _LOOK_AGAIN_NS
            due = next_due(due, began, clock(), interval_ns)
        self.flush()
        return True

    def read_slow(self) -> None:
        health = {}
        for nth, (card, reader) in enumerate(self.readers, -len(self.readers)):
            self.touch(card)
            for name, value in reader.read_slow().items():
                self.values[nth * len(METRICS) + METRICS.index(name)] = value
            health[reader.device.uuid] = reader.health()
        self.outbox.append(Checkup(self.times[-1], health))

    def list_clients(self) -> None:
        clients = []
        for card, reader in self.readers:
            self.touch(card)
            clients += [Client(reader.device.uuid, pid, mib) for pid, mib in reader.processes().items()]
        self.outbox.append(Clients(time.monotonic_ns(), tuple(clients)))

    def outdated(self) -> bool:
        found = self.library.outdated() if self.library else open_library(self.options.probes, self.touch)[0]
        self.touch(NO_CARD)
        return bool(found)

    def flush(self) -> None:
        self.touch(NO_CARD)
        if self.times:
            times, values = self.times, self.values
            packed = struct.pack(f"<{len(times)}q", *times), struct.pack(f"<{len(values)}f", *values)
            self.outbox.append(Ticks(times[-1], *packed))
            times.clear()
            values.clear()
        self.send(*self.outbox)
        self.outbox.clear()

    def touch(self, card: int) -> None:
        self.board[0] = card

    def send(self, *messages: msgspec.Struct) -> None:
        data = b"".join(map(framed, messages))
        while data:
            data = data[os.write(self.out, data) :]


def _read_orders() -> list[bytes]:
    data = os.read(_ORDERS, 1 << 16)
    while data and not data.endswith(b"\n") and (more := os.read(_ORDERS, 1 << 16)):
        data += more
    return data.splitlines()


def main(options: str, out: str, board: str) -> int:
    loop = _Loop(msgspec.json.decode(options, type=SamplerOptions), int(out), mmap.mmap(int(board), 1))
    try:
        loop.run()
    except Exception as error:
        with suppress(OSError):
            loop.send(Failed(f"{type(error).__name__}: {error}"))
        return 1
    finally:
        if loop.library:
            loop.library.close()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
