"""The node's InfiniBand and Ethernet byte counters."""

import os
from contextlib import suppress
from io import FileIO
from pathlib import Path

from fallow.model.samples.records import Traffic
from fallow.probes.proc_stat import read_small

_ETHERNET = b"1"


class Network:
    """Reads the physical ports only, because bonds, VLANs and IP over InfiniBand repeat their bytes.

    RDMA over Ethernet bypasses the Ethernet counters, and counts as InfiniBand.
    """

    def __init__(self, now_ns: int, classes: Path = Path("/sys/class")) -> None:
        adapters = [
            port
            for port in classes.glob("net/*")
            if (port / "device").exists() and (read_small(f"{port}/type") or b"").strip() == _ETHERNET
        ]
        ports = list(classes.glob("infiniband/*/ports/*/counters"))
        # InfiniBand counts words of four bytes.
        files = {
            "infiniband_tx": (4, [f"{port}/port_xmit_data" for port in ports]),
            "infiniband_rx": (4, [f"{port}/port_rcv_data" for port in ports]),
            "ethernet_tx": (1, [f"{adapter}/statistics/tx_bytes" for adapter in adapters]),
            "ethernet_rx": (1, [f"{adapter}/statistics/rx_bytes" for adapter in adapters]),
        }
        self._files: dict[str, tuple[int, list[FileIO]]] = {}
        for name, (scale, paths) in files.items():
            with suppress(OSError):
                self._files |= {name: (scale, [FileIO(path) for path in paths])} if paths else {}
        self._then, self._before = now_ns, self._count()
        self.kinds = tuple(dict.fromkeys(name.partition("_")[0] for name in self._before))

    def read(self, now_ns: int) -> Traffic | None:
        """The traffic since the last call. A counter that was reset gives nothing."""
        then, before = self._then, self._before
        self._then, self._before = now_ns, self._count()
        moved = {name: n - before[name] for name, n in self._before.items() if n >= before.get(name, n + 1)}
        return Traffic(then, now_ns, **moved) if moved and now_ns > then else None

    def _count(self) -> dict[str, int]:
        counts = {}
        for name, (scale, files) in self._files.items():
            with suppress(OSError, ValueError):
                counts[name] = scale * sum([int(os.pread(file.fileno(), 32, 0)) for file in files])
        return counts
