"""The processes on an NVIDIA GPU.

nvidia-ml-py knows only the newest version of these calls, which old drivers lack, and whose struct it has had wrong.
"""

import ctypes
from typing import Any

import pynvml

from fallow.model.samples.devices import MIB
from fallow.probes.nvml_calls import is_lasting, status_of

_LISTS = ("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetMPSComputeRunningProcesses")
_UNKNOWN_BYTES = 2**64 - 1


class _FirstProcess(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong))


class _Process(ctypes.Structure):
    _fields_ = (*_FirstProcess._fields_, ("gpu_instance", ctypes.c_uint), ("compute_instance", ctypes.c_uint))


# Version 2 comes first: in version 3, early drivers of the 535 series have a longer struct.
_VERSIONS = {"_v2": _Process, "_v3": _Process, "": _FirstProcess}


class ProcessLists:
    def __init__(self, handle: Any) -> None:
        self._handle, self._room = handle, 64
        self._calls = []
        for stem in _LISTS:
            versions = ((stem + suffix, struct) for suffix, struct in _VERSIONS.items())
            self._calls += [call for call in versions if not is_lasting(self._call(*call)[0])][:1]

    def read(self) -> dict[int, int | None] | None:
        """MiB by process id, or None if the driver does not say who is on the GPU."""
        answers = [self._call(*call) for call in self._calls]
        if not answers or answers[0][0]:
            return None
        found = (process for _, processes in answers for process in processes)
        return {process.pid: None if process.bytes == _UNKNOWN_BYTES else process.bytes // MIB for process in found}

    def _call(self, name: str, struct: Any) -> tuple[int, list[Any]]:
        # With twice the room that it is told of, a driver with longer structs still writes only here.
        count, processes = ctypes.c_uint(self._room), (struct * (2 * self._room))()
        status = status_of(name, self._handle, ctypes.byref(count), processes)
        if status == pynvml.NVML_ERROR_INSUFFICIENT_SIZE and self._room < count.value < 2**16:
            self._room = 2 * count.value
            return self._call(name, struct)
        return status, [] if status else processes[: min(count.value, self._room)]
