"""Generated recordings of `watch`, written quickly: files differ in node, job and clock, and share their samples."""

import struct
import zlib

import numpy as np

from fallow.model.samples.devices import METRICS, Device
from fallow.model.samples.records import FORMAT_VERSION, NS, Began, Ended, Header, Holder, Holding, Ticks
from fallow.system.checksummed_records import framed
from helpers.standin.signals import measured, stalling

_GZIP_HEAD = b"\x1f\x8b\x08" + bytes(7)


class Recordings:
    """Of a job that stalls every `period_s`, in segments of an hour as `watch` writes them."""

    def __init__(self, length_s, gpus, period_s=7.0):
        self.length_s, self.gpus, self.samples = length_s, gpus, length_s * 10 * gpus
        random = np.random.default_rng(length_s)
        stalled = stalling(random, period_s, 0.3, length_s, 0.03)
        values = np.empty((length_s * 10, gpus, len(METRICS)), "<f4")
        for gpu in range(gpus):
            sm = np.nan_to_num(measured(random, 85 - 80 * stalled, 3, gaps=0), nan=50).round(1)
            rate = np.nan_to_num(measured(random, 2 + 90 * stalled, 1, gaps=0) * 100).round()
            known = {"sm_active_pct": sm, "busy_pct": sm.round(), "memory_used_mib": 30_000, "power_w": 70 + 4 * sm}
            for nth, name in enumerate(METRICS):
                values[:, gpu, nth] = known.get(name, rate if name.endswith("_s") else sm / 3)
        times = (np.arange(len(values), dtype="<i8") + 1) * (NS // 10)
        frames = [
            framed(Ticks(int(moments[-1]), moments.tobytes(), readings.tobytes()))
            for moments, readings in zip(np.split(times, length_s), np.split(values, length_s), strict=True)
        ]
        self._hours = [_packed(b"".join(frames[at : at + 3600])) for at in range(0, length_s, 3600)]

    def write(self, path, node, job, start_s):
        """`start_s` is in Unix time."""
        devices = tuple(Device(f"GPU-{node}-{n}", n, "Gpu", 80_000, probe="nvml-gpm") for n in range(self.gpus))
        holder = Holder("job", "job", 0, str(job), str(job), user="u1")
        opening = Began(("train",), 0), holder, *(Holding(device.uuid, "job", "environment", 0) for device in devices)
        pieces = []
        for hour, ticks in enumerate(self._hours):
            header = Header(FORMAT_VERSION, "watch", node, hour * 3600 * NS, start_s * NS, 100, 5000, METRICS, devices)
            pieces += [_packed(b"".join(map(framed, (header, *(() if hour else opening))))), ticks]
        pieces.append(_packed(framed(Ended(self.length_s * NS, 0, 1.0, None)), zlib.Z_FINISH))
        checksum = size = 0
        with path.open("wb") as file:
            file.write(_GZIP_HEAD)
            for plain, packed in pieces:
                checksum, size = zlib.crc32(plain, checksum), size + len(plain)
                file.write(packed)
            file.write(struct.pack("<II", checksum, size % 2**32))
        return path


def _packed(plain, ending=zlib.Z_FULL_FLUSH):
    """Flushed, so that pieces can follow each other in any order."""
    packer = zlib.compressobj(1, wbits=-15)
    return plain, packer.compress(plain) + packer.flush(ending)
