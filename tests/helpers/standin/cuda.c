/* A stand-in for libcuda.so.1, with the calls of bench/gpu_load.py, on the first GPU.
 * A kernel sleeps for its cycles. Kernels of several processes take turns. */
#include <string.h>
#include <sys/file.h>

#include "state.h"

enum { OK, OUT_OF_MEMORY = 2, SMS = 132, CONTEXT_MIB = 520 };
#define CLOCK_HZ 1.98e9

static int lock;
static Client *own;

static int hold(int mib) {
    Gpu *gpu = state->gpu;
    flock(lock, LOCK_EX);
    int fits = summed(gpu).mib + mib <= state->row[0][TOTAL] - state->row[0][RESERVED];
    if (fits && !own) {
        for (own = gpu->client; own < gpu->client + gpu->clients && !has_ended(own->pid); own++) {}
        *own = (Client){getpid()};
        gpu->clients += own == gpu->client + gpu->clients;
    }
    if (fits) own->mib += mib;
    flock(lock, LOCK_UN);
    return fits ? OK : OUT_OF_MEMORY;
}

int cuInit(unsigned flags) { lock = open_state(); return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = SMS; return OK; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (state->row[0][TOTAL] - state->row[0][RESERVED]) * MIB; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return hold(CONTEXT_MIB); }
int cuCtxSetCurrent(void *context) { return OK; }
int cuCtxSynchronize(void) { return OK; }
int cuModuleLoadData(void **module, const void *image) { return OK; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return OK; }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return hold(bytes / MIB); }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_OUT_OF_MEMORY"; return OK; }

int cuLaunchKernel(void *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, uint64_t **arguments, void **extra) {
    flock(lock, LOCK_EX);
    double began = now();
    usleep(*arguments[0] / CLOCK_HZ * 1e6);
    double took_s = now() - began;
    state->gpu->busy_s += took_s;
    state->gpu->sm_s += took_s * blocks / SMS;
    flock(lock, LOCK_UN);
    return OK;
}
