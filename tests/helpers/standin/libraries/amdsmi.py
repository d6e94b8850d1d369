"""A stand-in for AMD SMI's Python package, with one card. Its answers have the shapes of ROCm 6.3 and 7.0."""

import os
import time


class AmdSmiException(Exception):
    pass


def amdsmi_init():
    pass


def amdsmi_shut_down():
    pass


def amdsmi_get_processor_handles():
    return [object()]


def amdsmi_get_gpu_device_uuid(handle):
    return "1fff74a1-0000-1000-8000-000000000001"


def amdsmi_get_gpu_asic_info(handle):
    return {"market_name": "Stand-in MI300X"}


def amdsmi_get_gpu_activity(handle):
    return {"gfx_activity": 98, "umc_activity": 12, "mm_activity": "N/A"}


def amdsmi_get_gpu_vram_usage(handle):
    return {"vram_total": 196_592, "vram_used": 526}


def amdsmi_get_power_info(handle):
    return {"current_socket_power": "N/A", "average_socket_power": 124}


def amdsmi_get_gpu_metrics_info(handle):
    links = ["N/A", round(time.monotonic() * 102_400)]
    counters = {"xgmi_write_data_acc": links, "xgmi_read_data_acc": links * 2}
    return {"current_gfxclk": 1980, "temperature_hotspot": 61, "throttle_status": False, **counters}


def amdsmi_get_gpu_total_ecc_count(handle):
    raise AmdSmiException("AMDSMI_STATUS_NOT_SUPPORTED")


def amdsmi_get_gpu_process_list(handle):
    return [{"pid": os.getppid(), "memory_usage": {"vram_mem": 500 << 20}}, {"pid": 1, "memory_usage": {"vram_mem": 0}}]
