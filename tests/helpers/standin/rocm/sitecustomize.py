"""A stand-in for libamd_smi.so, under AMD's real Python package. Python loads this file from PYTHONPATH at its start.

It fills the package's own structs by field name, since their layout changes with each version. As in the library, a
field that a GPU lacks has every bit set. ROCM_STANDIN is JSON: `hip_ids`, with one for each GPU, and `no_render_node`.
"""

import ctypes
import json
import os
import time

SETTINGS = {"hip_ids": [0], "no_render_node": False} | json.loads(os.environ.get("ROCM_STANDIN", "{}"))
NOT_SUPPORTED, FIRST_HANDLE = 2, 0x100
_load = ctypes.CDLL


def _fill(target, **values):
    struct = target._obj
    ctypes.memset(target, 0xFF, ctypes.sizeof(struct))
    for name, kind, *_ in struct._fields_:
        if issubclass(kind, ctypes.Array) and kind._type_ is ctypes.c_char:
            setattr(struct, name, values.get(name, b""))
        elif name in values and isinstance(values[name], list):
            getattr(struct, name)[1 : 1 + len(values[name])] = values[name]
        elif name in values:
            setattr(struct, name, values[name])


def _list(count, room, items):
    count._obj.value = len(items)
    if room:
        room[: len(items)] = items


def _nth(gpu):
    return gpu.value - FIRST_HANDLE


def _describe(process, pid):
    """A process that has the driver open is listed for every GPU."""
    process.pid, process.memory_usage.vram_mem = pid, 0 if pid == 1 else 500 << 20


def amdsmi_init(flags):
    pass


def amdsmi_shut_down():
    pass


def amdsmi_get_socket_handles(count, room):
    _list(count, room, [FIRST_HANDLE + nth for nth in range(len(SETTINGS["hip_ids"]))])


def amdsmi_get_processor_handles(socket, count, room):
    _list(count, room, [getattr(socket, "value", socket)])


def amdsmi_get_gpu_device_uuid(gpu, length, text):
    text.value = b"1fff74a1-0000-1000-8000-%012d" % _nth(gpu)


def amdsmi_get_gpu_asic_info(gpu, out):
    _fill(out, market_name=b"Stand-in MI250X")


def amdsmi_get_gpu_enumeration_info(gpu, out):
    _fill(out, drm_render=128 + _nth(gpu), hip_id=SETTINGS["hip_ids"][_nth(gpu)])


def amdsmi_get_gpu_activity(gpu, out):
    _fill(out, gfx_activity=98, umc_activity=12)


def amdsmi_get_gpu_vram_usage(gpu, out):
    total, used = (0, 0) if SETTINGS["no_render_node"] else (131_056, 526)
    _fill(out, vram_total=total, vram_used=used)


def amdsmi_get_power_info(gpu, out):
    _fill(out, current_socket_power=0xFFFF, average_socket_power=124)


def amdsmi_get_gpu_metrics_info(gpu, out):
    kib = round(time.monotonic() * 102_400)
    _fill(out, current_gfxclk=1980, temperature_hotspot=61, xgmi_write_data_acc=[kib], xgmi_read_data_acc=[kib] * 2)


def amdsmi_get_gpu_process_list(gpu, count, room):
    count._obj.value = 2
    for nth, pid in enumerate((os.getppid(), 1)):
        if isinstance(room[nth], int):
            room[nth] = pid
        else:
            _describe(room[nth], pid)


def amdsmi_get_gpu_process_info(gpu, pid, out):
    _describe(out._obj, pid.value)


class _Library:
    def __getattr__(self, name):
        return lambda *arguments: globals()[name](*arguments) or 0 if name in globals() else NOT_SUPPORTED


ctypes.CDLL = lambda name, *more, **named: _Library() if "libamd_smi" in str(name) else _load(name, *more, **named)
