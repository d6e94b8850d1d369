"""Profiling counters from a running DCGM host engine, for NVIDIA GPUs before Hopper."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fallow.model.samples.devices import COUNTER_METRICS, MIB
from fallow.probes.base import NAN, Unavailable, Values

_BINDINGS = ("/usr/share/datacenter-gpu-manager-4/bindings/python3", "/usr/local/dcgm/bindings/python3")
# Ids, because DCGM 4 renamed the constants. Ratios run from 0 to 1, and links are in bytes a second.
_FIELDS = dict(zip(COUNTER_METRICS, (1002, 1003, 1004, 1005, 1009, 1010, 1011, 1012), strict=True))
_UUID_FIELD, _GPU, _GPU_INSTANCE = 54, 1, 4
# Values from here up mean "missing", as while the engine starts or is paused for a profiler.
_BLANK = 140737488355328
_INTERVAL_US, _OLDEST_US = 100_000, 1_000_000
# Some versions keep samples for the shortest time that any watcher asks for.
_KEPT_S = 600.0


class Engine:
    """A connection to a host engine. Fallow never starts its own, which would fight the site's over the counters."""

    def __init__(self, address: str) -> None:
        sys.path += [folder for folder in _BINDINGS if folder not in sys.path and Path(folder).is_dir()]
        try:
            self._agent, self._structs = map(importlib.import_module, ("dcgm_agent", "dcgm_structs"))
        except ImportError as error:
            advice = "Install datacenter-gpu-manager, or put its Python bindings on PYTHONPATH."
            raise Unavailable(f"DCGM is not installed. {advice}") from error
        self.lost = self._paused = False
        self._names = 0
        self._handle = None
        # The engine has 64 groups of each kind for all its clients, so GPUs with the same metrics share one.
        self._groups: dict[tuple[str, ...], tuple[Any, Any]] = {}
        try:
            self._structs._dcgmInit()
            self._agent.dcgmInit()
            settings = self._structs.c_dcgmConnectV2Params_v2()
            settings.timeoutMs, settings.addressIsUnixSocket = 2000, int(address.startswith("/"))
            self._handle = self._agent.dcgmConnect_v2(address, settings)
            self._entities = self._find_entities()
        except self._structs.DCGMError as error:
            if self._handle:
                self.close()
            advice = (
                "Start one with `systemctl start nvidia-dcgm`, but not beside a dcgm-exporter that has an engine of "
                "its own, whose profiling a second one breaks."
            )
            raise Unavailable(f"No DCGM host engine answers at {address} ({error}). {advice}") from error

    def watch(
        self, gpu_uuid: str, instance: int | None, names: list[str]
    ) -> tuple[tuple[str, ...], Callable[[], Values]]:
        """The metrics that the engine grants for a GPU or MIG instance, and a function that reads them."""
        if (entity := self._entities.get((gpu_uuid, instance))) is None or (gpu_uuid, None) not in self._entities:
            raise Unavailable(f"The DCGM host engine does not list {gpu_uuid}. See: dcgmi discovery -l")
        try:
            offered = self._agent.dcgmProfGetSupportedMetricGroups(
                self._handle, self._entities[gpu_uuid, None].entityId
            )
            groups = offered.metricGroups[: offered.numMetricGroups]
            fields = {field for group in groups for field in group.fieldIds[: group.numFieldIds]}
            if granted := tuple(name for name in names if _FIELDS[name] in fields):
                self._add(entity, granted)
                return granted, lambda: self._read(entity, granted)
            refusal = "it lists none"
        except self._structs.DCGMError as error:
            refusal = str(error)
        raise Unavailable(f"DCGM gives no profiling metrics for {gpu_uuid} ({refusal}). See: dcgmi profile -l")

    def pause(self) -> None:
        """Let Nsight have the counters. This holds for the whole node, until `close`."""
        try:
            self._agent.dcgmProfPause(self._handle)
        except self._structs.DCGMError as error:
            raise Unavailable(f"DCGM refused to pause ({error}). Ask an operator for: dcgmi profile --pause") from error
        self._paused = True

    def close(self) -> None:
        """Resume profiling if paused, and disconnect. The engine drops the connection's groups and watches."""
        with suppress(self._structs.DCGMError):
            if self._paused:
                self._agent.dcgmProfResume(self._handle)
            self._agent.dcgmDisconnect(self._handle)

    def _read(self, entity: Any, names: tuple[str, ...]) -> Values:
        try:
            found = self._agent.dcgmEntitiesGetLatestValues(self._handle, [entity], [_FIELDS[n] for n in names], 0)
        except self._structs.DCGMError:
            self.lost, found = True, []
        oldest = time.time() * 1e6 - _OLDEST_US
        by_id = {value.fieldId: value for value in found if not value.status and value.ts >= oldest}
        return tuple(_scaled(name, by_id.get(field)) for name, field in _FIELDS.items())

    def _find_entities(self) -> dict[tuple[str, int | None], Any]:
        """DCGM's entities, by the GPU's UUID and the MIG instance. DCGM's own numbers need not be NVML's."""
        gpus = [self._entity(_GPU, number) for number in self._agent.dcgmGetAllSupportedDevices(self._handle)]
        live = self._structs.DCGM_FV_FLAG_LIVE_DATA
        uuids = self._agent.dcgmEntitiesGetLatestValues(self._handle, gpus, [_UUID_FIELD], live) if gpus else []
        entities: dict[tuple[str, int | None], Any] = {
            (found.value.str, None): self._entity(_GPU, found.entityId) for found in uuids
        }
        with suppress(self._structs.DCGMError):
            tree = self._agent.dcgmGetGpuInstanceHierarchy(self._handle)
            for item in tree.entityList[: tree.count]:
                if item.entity.entityGroupId == _GPU_INSTANCE:
                    key = item.info.gpuUuid, item.info.nvmlInstanceId
                    entities[key] = self._entity(_GPU_INSTANCE, item.entity.entityId)
        return entities

    def _entity(self, kind: int, number: int) -> Any:
        entity = self._structs.c_dcgmGroupEntityPair_t()
        entity.entityGroupId, entity.entityId = kind, number
        return entity

    def _add(self, entity: Any, names: tuple[str, ...]) -> None:
        agent, handle = self._agent, self._handle
        if names not in self._groups:
            group = agent.dcgmGroupCreate(handle, self._structs.DCGM_GROUP_EMPTY, self._new_name())
            self._groups[names] = (
                group,
                agent.dcgmFieldGroupCreate(handle, [_FIELDS[n] for n in names], self._new_name()),
            )
        group, fields = self._groups[names]
        agent.dcgmGroupAddEntity(handle, group, entity.entityGroupId, entity.entityId)
        try:
            agent.dcgmWatchFields(handle, group, fields, _INTERVAL_US, _KEPT_S, 0)
        except self._structs.DCGMError:
            # A failed watch has ended those of the group's other GPUs too.
            agent.dcgmGroupRemoveEntity(handle, group, entity.entityGroupId, entity.entityId)
            with suppress(self._structs.DCGMError):
                agent.dcgmWatchFields(handle, group, fields, _INTERVAL_US, _KEPT_S, 0)
            raise

    def _new_name(self) -> str:
        self._names += 1
        return f"fallow-{os.getpid()}-{self._names}"


def _scaled(name: str, found: Any) -> float:
    if found is None:
        return NAN
    value = found.value.dbl if found.fieldType == ord("d") else found.value.i64
    return NAN if value >= _BLANK else float(value * 100 if name.endswith("_pct") else value / MIB)
