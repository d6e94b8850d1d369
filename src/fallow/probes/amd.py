"""AMD's GPUs, through the amdsmi package that comes with ROCm. It offers busy time, but nothing like SM activity."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fallow.model.samples.devices import METRICS, MIB, Device, Health
from fallow.probes.base import NAN, Library, LinkRates, ProbeOptions, Reader, Unavailable, Values, unanswering
from fallow.probes.sources import Polled

_BINDINGS = "/opt/rocm/share/amd_smi"
# For each call, the metrics that it gives and the keys that may hold them. Only newer GPUs have the current power.
_CALLS: dict[str, dict[str, tuple[str, ...]]] = {
    "amdsmi_get_gpu_activity": {"busy_pct": ("gfx_activity",), "memory_bandwidth_pct": ("umc_activity",)},
    "amdsmi_get_gpu_vram_usage": {"memory_used_mib": ("vram_used",)},
    "amdsmi_get_power_info": {"power_w": ("current_socket_power", "average_socket_power")},
}
# What the library puts in a field that a GPU lacks. Some versions pass it on.
_LACKING = (2**16 - 1, 2**32 - 1, 2**64 - 1)
Ask = Callable[..., Any]


class AmdSmi(Library):
    def __init__(self, options: ProbeOptions, touching: Callable[[int], None]) -> None:
        super().__init__()
        if _BINDINGS not in sys.path and Path(_BINDINGS).is_dir():
            sys.path.append(_BINDINGS)
        # Versions before 6.2 find their library only through this.
        os.environ.setdefault("ROCM_PATH", "/opt/rocm")
        try:
            self._smi = importlib.import_module("amdsmi")
        except (ImportError, OSError, KeyError, AttributeError) as error:
            raise Unavailable("AMD SMI is not installed. It comes with ROCm, in the package amd-smi-lib.") from error
        try:
            self._smi.amdsmi_init()
            self._handles = self._smi.amdsmi_get_processor_handles()
        except self._smi.AmdSmiException as error:
            raise Unavailable(f"AMD SMI did not start ({' '.join(str(error).split())}). See: amd-smi list") from error
        if not self._handles:
            raise Unavailable("AMD SMI shows no GPU. Join the groups render and video, or ask Slurm for one.")
        self.add_gpus(len(self._handles), options, touching)

    def outdated(self) -> bool:
        return len(self._ask("amdsmi_get_processor_handles") or ()) != len(self._handles)

    def close(self) -> None:
        self._ask("amdsmi_shut_down")

    def _ask(self, name: str, *arguments: object) -> Any:
        """Call an amdsmi function. None if the GPU or this version cannot answer, or its text is not UTF-8."""
        try:
            return getattr(self._smi, name)(*arguments) if hasattr(self._smi, name) else None
        except (self._smi.AmdSmiException, UnicodeDecodeError):
            return None

    def _open_gpu(self, index: int) -> list[Reader]:
        def ask(name: str, *arguments: object) -> Any:
            return self._ask(name, self._handles[index], *arguments)

        uuid = ask("amdsmi_get_gpu_device_uuid")
        return [_AmdReader(uuid, index, ask) if uuid else Reader(unanswering(index))]


class _AmdReader(Reader):
    def __init__(self, uuid: str, index: int, ask: Ask) -> None:
        self._ask = ask
        self._keys: dict[str, dict[str, str]] = {}
        total_mib = _number(ask("amdsmi_get_gpu_vram_usage"), "vram_total") or None
        for call, metrics in _CALLS.items():
            # Without the right to open the GPU's render node, the library may give zeros for its memory.
            answer = ask(call) if total_mib or "memory_used_mib" not in metrics else None
            for metric, keys in metrics.items():
                if working := [key for key in keys if _number(answer, key) is not None]:
                    self._keys.setdefault(call, {})[metric] = working[0]
        self._links = LinkRates(self._count_links)
        given = {*self._links.names, *(metric for keys in self._keys.values() for metric in keys)}
        device = Device(
            uuid=uuid,
            index=index,
            model=(ask("amdsmi_get_gpu_asic_info") or {}).get("market_name"),
            memory_total_mib=total_mib,
            minor=_number(numbers := ask("amdsmi_get_gpu_enumeration_info"), "drm_render"),
            hip_index=_number(numbers, "hip_id"),
            probe="amd-smi",
            metrics=tuple(name for name in METRICS if name in given),
            slow_metrics=self._links.names,
        )
        super().__init__(device, [Polled(self._read)])

    def _read(self) -> Values:
        values: dict[str, float] = {}
        for call, keys in self._keys.items():
            answer = self._ask(call)
            values |= {metric: value for metric, key in keys.items() if (value := _number(answer, key)) is not None}
        return tuple(values.get(name, NAN) for name in METRICS)

    def read_slow(self) -> dict[str, float]:
        return self._links.read()

    def health(self) -> Health:
        metrics, errors = self._ask("amdsmi_get_gpu_metrics_info"), self._ask("amdsmi_get_gpu_total_ecc_count")
        throttled = _number(metrics, "throttle_status")
        return Health(
            sm_clock_mhz=_number(metrics, "current_gfxclk"),
            temperature_c=_number(metrics, "temperature_hotspot"),
            throttled_by=None if throttled is None else ("hardware",) if throttled else (),
            corrected_errors=_number(errors, "correctable_count"),
            uncorrected_errors=_number(errors, "uncorrectable_count"),
        )

    def processes(self) -> dict[int, int | None]:
        found = list(filter(None, map(self._described, self._ask("amdsmi_get_gpu_process_list") or ())))
        # A process that has the driver open is listed for every GPU, with no memory on those that it does not use.
        held = {process["pid"]: _number(process.get("memory_usage"), "vram_mem") for process in found}
        return {pid: size and size // MIB for pid, size in held.items() if size != 0}

    def _described(self, process: Any) -> Any:
        """Before 6.1.2, the list holds handles or structs, about which one asks again."""
        return process if isinstance(process, dict) else self._ask("amdsmi_get_gpu_process_info", process)

    def _count_links(self) -> list[int] | None:
        metrics = self._ask("amdsmi_get_gpu_metrics_info") or {}
        directions = [
            [count for count in metrics.get(key, ()) if isinstance(count, int) and count != _LACKING[-1]]
            for key in ("xgmi_write_data_acc", "xgmi_read_data_acc")
        ]
        return [sum(counts) for counts in directions] if all(directions) else None


def _number(answer: Any, key: str) -> int | None:
    """The number under `key`, or None. For what a GPU lacks, newer versions write "N/A"."""
    value = answer.get(key) if answer else None
    return round(value) if isinstance(value, int | float) and value not in _LACKING else None
