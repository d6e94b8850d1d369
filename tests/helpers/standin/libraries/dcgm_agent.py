"""A stand-in host engine. Its address is a folder with `uuids` in it, and `paused` while it is paused.

It numbers the cards backwards, gives card n of `uuids` 10 × (n + 1)% SM activity, and has no NVLink counters.
"""

import time
from pathlib import Path
from types import SimpleNamespace

from dcgm_structs import DCGMError

_watched = {}


def _uuids(folder):
    if not (folder / "uuids").exists():
        raise DCGMError("Host engine connection invalid/disconnected")
    return (folder / "uuids").read_text().split()


def dcgmInit():
    pass


def dcgmConnect_v2(address, settings):
    _uuids(Path(address))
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


def dcgmFieldGroupCreate(folder, fields, name):
    return fields


def dcgmWatchFields(folder, group, fields, every_us, keep_s, keep_samples):
    if {1011, 1012} & set(fields):
        raise DCGMError("Feature not supported")
    _watched.update({(number, field): time.time() for number in group for field in fields})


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
    blank = field != 54 and ((folder / "paused").exists() or time.time() < _watched[number, field] + 0.25)
    if field >= 1009:
        found.fieldType = ord("i")
    ratio, count = (140737488355328.0, 0x7FFFFFFFFFFFFFF0) if blank else ((card + 1) / 10, 64 << 20)
    found.value = SimpleNamespace(str=uuids[card], dbl=ratio, i64=count)
    return found
