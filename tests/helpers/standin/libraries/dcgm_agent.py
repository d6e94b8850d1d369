"""A stand-in host engine. Its address is a folder with `uuids` in it, and `paused` while it is paused.

It numbers the GPUs backwards, gives GPU n of `uuids` 10 × (n + 1)% SM activity, and has no NVLink counters. It will not
profile the GPUs in `refused`. Each connection and each field group adds a line to `calls`.
"""

import math
import time
from itertools import product
from pathlib import Path
from types import SimpleNamespace

from dcgm_structs import DCGMError

_PROFILED = ((1002, 1003), (1004,), (1005,), (1009, 1010))
_watched = {}


def _uuids(folder):
    if not (folder / "uuids").exists():
        raise DCGMError("Host engine connection invalid/disconnected")
    return (folder / "uuids").read_text().split()


def _note(folder, call):
    with (folder / "calls").open("a") as file:
        print(call, file=file)


def dcgmInit():
    pass


def dcgmConnect_v2(address, settings):
    _uuids(Path(address))
    _note(Path(address), "connect")
    return Path(address)


def dcgmDisconnect(folder):
    pass


def dcgmGetAllSupportedDevices(folder):
    return list(range(len(_uuids(folder))))


def dcgmGetGpuInstanceHierarchy(folder):
    raise DCGMError("Feature not supported")


def dcgmGroupCreate(folder, kind, name):
    return []


def dcgmGroupAddEntity(folder, group, kind, number):
    group.append(number)


def dcgmGroupRemoveEntity(folder, group, kind, number):
    group.remove(number)


def dcgmFieldGroupCreate(folder, fields, name):
    _note(folder, "field group")
    return fields


def dcgmProfGetSupportedMetricGroups(folder, number):
    groups = [SimpleNamespace(numFieldIds=len(fields), fieldIds=[*fields, 0]) for fields in _PROFILED]
    return SimpleNamespace(numMetricGroups=len(groups), metricGroups=groups)


def dcgmWatchFields(folder, group, fields, every_us, keep_s, keep_samples):
    """As in DcgmHostEngineHandler::WatchFieldGroup, a failure ends every profiling watch of the group's GPUs."""
    refused = (folder / "refused").read_text().split() if (folder / "refused").exists() else []
    if set(fields).difference(*_PROFILED) or any(_uuids(folder)[-1 - number] in refused for number in group):
        for key in [key for key in _watched if key[0] in group]:
            del _watched[key]
        raise DCGMError("Feature not supported")
    for key in product(group, fields):
        _watched.setdefault(key, time.time())


def dcgmProfPause(folder):
    (folder / "paused").touch()


def dcgmProfResume(folder):
    (folder / "paused").unlink()


def dcgmEntitiesGetLatestValues(folder, entities, fields, flags):
    return [_latest(folder, entity.entityId, field) for entity in entities for field in fields]


def _latest(folder, number, field):
    uuids = _uuids(folder)
    card = len(uuids) - 1 - number
    found = SimpleNamespace(entityId=number, fieldId=field, status=0, ts=time.time() * 1e6, fieldType=ord("d"))
    since = _watched.get((number, field), math.inf)
    blank = field != 54 and ((folder / "paused").exists() or time.time() < since + 0.25)
    if field >= 1009:
        found.fieldType = ord("i")
    ratio, count = (140737488355328.0, 0x7FFFFFFFFFFFFFF0) if blank else ((card + 1) / 10, 64 << 20)
    found.value = SimpleNamespace(str=uuids[card], dbl=ratio, i64=count)
    return found
