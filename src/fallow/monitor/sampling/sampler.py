"""The process that calls the GPU library. It touches no file, and ends when its standard input does."""

import mmap
import os
import sys
import time
from array import array
from contextlib import suppress
from itertools import count

import msgspec

from fallow.model.samples.devices import METRICS
from fallow.model.samples.records import Checkup, Client, Clients, Ticks
from fallow.monitor.sampling.messages import NO_GPU, SLOW_INTERVAL_MS, Failed, Found, SamplerOptions, Sampling
from fallow.monitor.sampling.ticker import Ticker
from fallow.probes.base import Library, Reader
from fallow.probes.gpus import open_library
from fallow.system.checksummed_records import framed

_LOOK_AGAIN_FRAMES = 60
_ORDERS = 0


class _Loop:
    def __init__(self, options: SamplerOptions, out: int, board: mmap.mmap) -> None:
        self.options, self.out, self.board = options, out, board
        self.library: Library | None = None
        self.readers: list[Reader] = []

    def run(self) -> None:
        self.library, declined = open_library(self.options.probes, self.touch)
        readers = self.library.readers if self.library else []
        self.touch(NO_GPU)
        self.send(Found(tuple(reader.device for reader in readers), declined))
        while orders := _read_orders():
            wanted = msgspec.json.decode(orders[-1], type=set[str])
            self.readers = [reader for reader in readers if reader.device.uuid in wanted]
            self.send(Sampling(tuple(reader.device for reader in self.readers)))
            if not self.sample():
                break

    def sample(self) -> bool:
        """Sample until new orders come (True), or the devices change and a new sampler must find them (False)."""
        interval_ms = self.options.interval_ms if self.readers else self.options.frame_ms
        ticks_a_frame, width = self.options.frame_ms // interval_ms, len(self.readers) * len(METRICS)
        ticker = Ticker(self.readers, interval_ms * 1_000_000, ticks_a_frame, self.board, _ORDERS)
        self.send(self.list_clients())
        for frame in count(1):
            if ticks := ticker.run():
                # Slow work follows a frame's last tick, so that it delays no reading.
                slow: list[msgspec.Struct] = []
                if not frame % (SLOW_INTERVAL_MS // self.options.frame_ms):
                    slow.append(self.read_slow(ticker.values, (ticks - 1) * width, ticker.times[ticks - 1]))
                if not frame % self.options.frames_a_list:
                    slow.append(self.list_clients())
                times, values = ticker.times[:ticks], ticker.values[: ticks * width]
                self.send(*slow, Ticks(times[-1], times.tobytes(), values.tobytes()))
            if ticks < ticks_a_frame or (not frame % _LOOK_AGAIN_FRAMES and self.outdated()):
                break
        return ticks < ticks_a_frame

    def read_slow(self, values: "array[float]", start: int, time_ns: int) -> Checkup:
        """Puts the slow metrics into the rows of the tick at `start`."""
        health = {}
        for nth, reader in enumerate(self.readers):
            self.touch(reader.device.index or 0)
            for name, value in reader.read_slow().items():
                values[start + nth * len(METRICS) + METRICS.index(name)] = value
            health[reader.device.uuid] = reader.health()
        self.touch(NO_GPU)
        return Checkup(time_ns, health)

    def list_clients(self) -> Clients:
        clients = []
        for reader in self.readers:
            self.touch(reader.device.index or 0)
            clients += [Client(reader.device.uuid, pid, mib) for pid, mib in reader.processes().items()]
        self.touch(NO_GPU)
        return Clients(time.monotonic_ns(), tuple(clients))

    def outdated(self) -> bool:
        found = self.library.outdated() if self.library else open_library(self.options.probes, self.touch)[0]
        self.touch(NO_GPU)
        return bool(found)

    def touch(self, gpu: int) -> None:
        self.board[0] = gpu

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
