"""GPU work of known size, through the CUDA driver alone.

usage: gpu_load.py duty SECONDS BLOCKS BUSY_S IDLE_S    spin on that many blocks (0 for one on each SM), then rest
       gpu_load.py work LAUNCHES CYCLES [REST_S MIB]    launch kernels one after another, and print the time taken
       gpu_load.py memory                               print the GPU's MiB
"""

import ctypes
import json
import sys
import time

PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 cycles) {
    .reg .pred %again;
    .reg .u64 %end, %now;
    ld.param.u64 %end, [cycles];
    mov.u64 %now, %clock64;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %clock64;
    setp.lt.u64 %again, %now, %end;
    @%again bra again;
    ret;
}
"""
_SM_COUNT, _HELD_MIB = 16, 2048


class Cuda:
    def __init__(self, held_mib=_HELD_MIB):
        self._library = ctypes.CDLL("libcuda.so.1")
        context, module, self._spin = (ctypes.c_void_p() for _ in range(3))
        device, sms, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint64()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        self._call("cuDeviceGetAttribute", ctypes.byref(sms), _SM_COUNT, device)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", ctypes.byref(module), PTX)
        self._call("cuModuleGetFunction", ctypes.byref(self._spin), module, b"spin")
        self._call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(int(held_mib) << 20))
        self._call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        self.total_mib = memory.value >> 20
        self.sms = sms.value

    def spin(self, blocks, cycles):
        argument = ctypes.c_uint64(cycles)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        self._call("cuLaunchKernel", self._spin, blocks, 1, 1, 1024, 1, 1, 0, None, arguments, None)
        self._call("cuCtxSynchronize")

    def _call(self, name, *arguments):
        if status := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(text))
            sys.exit(f"{name} failed with {(text.value or b'error %d' % status).decode()}")


def duty(seconds, blocks, busy_s, idle_s):
    """Prints the seconds in which kernels ran, and the share of the SMs that they had."""
    cuda = Cuda()
    blocks, spun_s, end = int(blocks) or cuda.sms, 0, time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        while time.monotonic() < began + busy_s:
            cuda.spin(blocks, 10_000_000)
        spun_s += time.monotonic() - began
        time.sleep(idle_s)
    print(json.dumps({"busy_s": spun_s, "sm_share": blocks / cuda.sms, "held_mib": _HELD_MIB}))


def work(launches, cycles, rest_s=0, held_mib=_HELD_MIB):
    cuda = Cuda(held_mib)
    began = time.perf_counter()
    for _ in range(int(launches)):
        cuda.spin(cuda.sms, int(cycles))
        if rest_s:
            time.sleep(rest_s)
    print(time.perf_counter() - began)


if __name__ == "__main__":
    {"duty": duty, "work": work, "memory": lambda: print(Cuda().total_mib)}[sys.argv[1]](*map(float, sys.argv[2:]))
