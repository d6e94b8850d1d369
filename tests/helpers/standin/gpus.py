"""GPUs behind the stand-in NVML, which play the H100 recording."""

import csv
import ctypes
import gzip
import mmap
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
RECORDING = HERE.parents[1] / "data/gpu/workloads_100ms.csv.gz"
HANG, CRASH, FALL_OFF, STARTING = 1, 2, 3, 4
GPM, INSTANT_POWER, MEMORY_V2, NVLINK, MIG, SUMS, HOST_PIDS, KERNELS, NO_MEMORY = (1 << n for n in range(9))
HOPPER, AMPERE, OLD = GPM | INSTANT_POWER | MEMORY_V2 | NVLINK, MEMORY_V2 | NVLINK, 0
_COLUMNS = (
    "graphics_pct sm_active_pct sm_occupancy_pct tensor_pct dram_bw_pct pcie_tx_mib_s pcie_rx_mib_s nvlink_rx_mib_s "
    "nvlink_tx_mib_s util_gpu_pct memory_used_mib memory_reserved_mib memory_total_mib "
    "power_average_mw power_instant_mw"
).split()
_NUMBERS = "parent slices minor features first_row rows fault fault_once throttle refusals costly_reads clients".split()


class Gpu(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_char * 64),
        ("name", ctypes.c_char * 64),
        ("busy_s", ctypes.c_double),
        ("sm_s", ctypes.c_double),
        *((name, ctypes.c_int32) for name in _NUMBERS),
        ("client", ctypes.c_int32 * 4 * 64),
    )

    def play(self, workload):
        """A workload's steady rows, over and over, or a range of the recording's rows."""
        rows = workload if isinstance(workload, range) else rows_of(workload)
        self.rows = 1
        self.first_row, self.rows = rows[0], len(rows)

    def run(self, pid, mib=1000, mps=False):
        self.client[self.clients][:] = pid, mib, mps, 0
        self.clients += 1

    def fail(self, fault, once=False):
        self.fault_once, self.fault = once, fault


class _State(ctypes.Structure):
    _fields_ = (("init_status", ctypes.c_int32), ("gpus", ctypes.c_int32), ("gpu", Gpu * 24))


@cache
def recording():
    with gzip.open(RECORDING, "rt") as file:
        return list(csv.DictReader(file))


def rows_of(workload):
    if workload == "empty":
        return range(19)
    found = [at for at, row in enumerate(recording()) if (row["workload"], row["phase"]) == (workload, "steady")]
    return range(found[0], found[-1] + 1)


def steady_mean(workload, column):
    """Without the stale rows."""
    rows = [recording()[at] for at in rows_of(workload)]
    values = [float(row[column]) for row in rows if row["dram_bw_pct"].lower() != "nan"]
    return sum(values) / len(values)


@cache
def _library(driver):
    folder = tempfile.TemporaryDirectory(prefix="nvml-")
    Path(folder.name).chmod(0o755)
    for name, source in (("libnvidia-ml.so.1", "nvml.c"), ("libcuda.so.1", "cuda.c")):
        flags = ["-O2", "-shared", "-fPIC", f"-DDRIVER={driver}"]
        subprocess.run(["cc", *flags, "-o", f"{folder.name}/{name}", HERE / source, "-lm"], check=True)
    return folder


class Gpus:
    """A node's GPUs. Run Fallow with `environment`, and change them at any time."""

    def __init__(self, path, *workloads, features=HOPPER, driver=580):
        self.driver = driver
        rows = (ctypes.c_double * (len(recording()) * len(_COLUMNS)))(
            *(float(r[c]) for r in recording() for c in _COLUMNS)
        )
        self.path = Path(path)
        self.path.write_bytes(bytes(_State()) + bytes(rows))
        self.path.chmod(0o666)
        self.state = self._mapped(path)
        for workload in workloads:
            self.add(workload, features)

    @classmethod
    def of_this_process(cls):
        """For a watched command, which puts itself on a GPU."""
        return cls._mapped(os.environ["NVML_STANDIN"]).gpu

    @staticmethod
    def _mapped(path):
        with Path(path).open("r+b") as file:
            return _State.from_buffer(mmap.mmap(file.fileno(), 0))

    @property
    def variables(self):
        return {"NVML_STANDIN": str(self.path), "LD_LIBRARY_PATH": _library(self.driver).name}

    @property
    def environment(self):
        return os.environ | self.variables

    def add(self, workload, features=HOPPER, parent=-1, slices=7):
        at = self.state.gpus
        gpu = self.state.gpu[at]
        gpu.uuid = f"{'GPU' if parent < 0 else 'MIG'}-{self.path.stem}-{at}".encode()
        gpu.name = b"Stand-in H100" + (b"" if parent < 0 else b" MIG %dg" % slices)
        gpu.parent, gpu.slices, gpu.minor, gpu.features = parent, slices, at, features
        gpu.play(workload)
        self.state.gpus += 1
        return gpu

    def __getitem__(self, at):
        return self.state.gpu[at]
