"""Finding NVIDIA's GPUs and MIG instances, and the best source of counters for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml

from fallow.model.samples.devices import COUNTER_METRICS, MIB, Device
from fallow.probes import gpm
from fallow.probes.base import Library, ProbeOptions, Reader, Unavailable, unanswering
from fallow.probes.dcgm import Engine
from fallow.probes.nvml_calls import ask, is_offered
from fallow.probes.nvml_reader import Counters, NvmlReader
from fallow.probes.sources import Polled

_ADVICE = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "NVIDIA's driver is not installed: there is no libnvidia-ml.so.1. "
    "In a container, start it with --nv or --gpus.",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "NVIDIA's driver is not loaded. See: nvidia-smi",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "NVIDIA's library and kernel module differ in version. Reboot the node.",
}
_ONLY_IF_ASKED = (
    "It would give SM activity here, but is used only with --probe dcgm: it locks out Nsight, and makes the "
    "site's own DCGM monitoring sample every 100 ms too. If dcgm-exporter runs here, import its series instead."
)


class Nvml(Library):
    def __init__(self, options: ProbeOptions, touching: Callable[[int], None]) -> None:
        super().__init__()
        self._options, self._touching = options, touching
        self._engine: Engine | None = None
        self._wants_engine = False
        # What failed at the start, but may work later.
        self._retries: list[Callable[[], object]] = []
        try:
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise Unavailable(_ADVICE.get(error.value, f"NVML did not start ({error}). See: nvidia-smi")) from error
        if not self._count:
            raise Unavailable("NVIDIA's driver shows no GPU. In a Slurm job, ask for one with --gpus=1.")
        if options.pause_dcgm:
            self._pause_engine()
        self.add_gpus(self._count, options, touching)
        self._layout = self._read_layout()

    def outdated(self) -> bool:
        if (self._engine and self._engine.lost) or any(retry() for retry in self._retries):
            return True
        if self._wants_engine and not self._engine:
            self.declined.pop("dcgm", None)
            if self._attached():
                return True
        return ask(pynvml.nvmlDeviceGetCount) != self._count or self._read_layout() != self._layout

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        ask(pynvml.nvmlShutdown)

    def _read_layout(self) -> list[list[str | None]]:
        layout = []
        for index in sorted(set(range(self._count)) - {device.index for device in self._options.skipped}):
            self._touching(index)
            gpu = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
            layout.append([ask(pynvml.nvmlDeviceGetUUID, handle) for handle in _parts(gpu)] if gpu else [])
        return layout

    def _open_gpu(self, index: int) -> list[Reader]:
        gpu = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        if not (gpu and (gpu_uuid := ask(pynvml.nvmlDeviceGetUUID, gpu))):
            return [Reader(unanswering(index))]
        readers: list[Reader] = []
        for handle in _parts(gpu):
            share, instance, owns_counters = 1.0, None, True
            if handle is not gpu:
                instance = ask(pynvml.nvmlDeviceGetGpuInstanceId, handle)
                size = ask(pynvml.nvmlDeviceGetAttributes, handle)
                slices = ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu)
                share = (size.computeInstanceSliceCount if size else 1) / slices
                # Counters are kept for each GPU instance, which several compute instances may share.
                fills_instance = size and size.computeInstanceSliceCount == size.gpuInstanceSliceCount
                owns_counters = instance is not None and fills_instance
            memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            if not memory and is_offered(pynvml.nvmlDeviceGetMemoryInfo, handle):
                self._retries.append(partial(ask, pynvml.nvmlDeviceGetMemoryInfo, handle))
            device = Device(
                uuid=ask(pynvml.nvmlDeviceGetUUID, handle) or f"{gpu_uuid}/{len(readers)}",
                index=index,
                model=ask(pynvml.nvmlDeviceGetName, handle),
                memory_total_mib=memory.total // MIB if memory else None,
                minor=ask(pynvml.nvmlDeviceGetMinorNumber, gpu),
                card_share=share,
            )
            counters = self._counters(gpu, gpu_uuid, instance) if owns_counters else Counters()
            readers.append(NvmlReader(device, handle, gpu, counters))
        return readers

    def _counters(self, gpu: Any, gpu_uuid: str, instance: int | None) -> Counters:
        # A MIG instance's link rates are nonsense.
        wanted = [name for name in COUNTER_METRICS if instance is None or not name.endswith("_mib_s")]
        if self._options.probe in (None, "nvml-gpm"):
            take = gpm.sample_taker(gpu, instance)
            if take and "sm_active_pct" in (names := gpm.supported(take, wanted)):
                slow = () if self._options.all_metrics else tuple(name for name in names if name in gpm.COSTLY)
                fast = tuple(name for name in names if name not in slow)
                window = gpm.window(take, fast)
                return Counters("nvml-gpm", fast, window, slow, gpm.window(take, slow) if slow else None)
            if take or is_offered(pynvml.nvmlGpmQueryDeviceSupport, gpu):
                self._retries.append(partial(gpm.has_begun, gpu, instance))
            self.declined["nvml-gpm"] = "A GPU gives no GPM counters. They need Hopper or later, and driver 520."
        if self._options.probe is None:
            self.declined["dcgm"] = _ONLY_IF_ASKED
        elif self._options.probe == "dcgm" and not self._options.pause_dcgm:
            self._wants_engine = True
            try:
                if engine := self._attached():
                    names, read = engine.watch(gpu_uuid, instance, wanted)
                    return Counters("dcgm", names, Polled(read))
            except Unavailable as error:
                self.declined["dcgm"] = str(error)
        return Counters()

    def _attached(self) -> Engine | None:
        if not self._engine and "dcgm" not in self.declined:
            try:
                self._engine = Engine(self._options.dcgm_address)
            except Unavailable as error:
                self.declined["dcgm"] = str(error)
        return self._engine

    def _pause_engine(self) -> None:
        try:
            if engine := self._attached():
                engine.pause()
        except Unavailable as error:
            self.declined["dcgm"] = str(error)


def _parts(gpu: Any) -> list[Any]:
    """The GPU's MIG instances, or else the GPU."""
    mode = ask(pynvml.nvmlDeviceGetMigMode, gpu)
    if not (mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE):
        return [gpu]
    places = range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
    return [handle for place in places if (handle := ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, place))]
