/* A stand-in for libnvidia-ml.so.1. It plays recorded rows, and fails on demand.
 *
 * A card moves on by one row at each new GPM sample, or at each reading of its busy time if it has no GPM.
 * With SUMS, the memory and busy time of its live clients are added to the row's.
 * With KERNELS, its busy time and SM activity are those of the kernels that cuda.c has run.
 * DRIVER is the version whose calls it has. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "state.h"

enum { OK, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15, UNKNOWN = 999 };
enum { NO_FAULT, HANG, CRASH, FALL_OFF, STARTING };

typedef struct { Gpu *gpu; long step; double time, sm_s; } Sample;
typedef struct { unsigned id; int status; double value; char *description[3]; } Metric;
typedef struct { unsigned version, count; Sample *first, *second; Metric metric[]; } Request;
typedef struct { uint32_t id, scope; int64_t time, latency; int type, status; union { unsigned small; uint64_t large; } value; } Field;
typedef struct { unsigned pid; uint64_t bytes; unsigned instance, compute_instance; uint64_t protected_bytes; } Process;

static long steps[MOST_GPUS];
static double stepped[MOST_GPUS];

static double *row_at(Gpu *gpu, long step) { return state->row[gpu->first_row + step % gpu->rows]; }
static double *row(Gpu *gpu) { return row_at(gpu, steps[gpu - state->gpu]); }

/* As on the real card, counters that are read again within 50 ms have not moved. */
static long advance(Gpu *gpu) {
    long at = gpu - state->gpu;
    if (now() - stepped[at] > .05) {
        steps[at]++;
        stepped[at] = now();
    }
    return steps[at];
}
static int fault(Gpu *gpu) {
    int kind = gpu->fault;
    if (kind && gpu->fault_once) gpu->fault = NO_FAULT;
    while (kind == HANG) pause();
    if (kind == CRASH) raise(SIGSEGV);
    return kind == FALL_OFF ? LOST : OK;
}
static int refuse(Gpu *gpu) { gpu->refusals++; return UNSUPPORTED; }
#define NEED(condition) do { if (fault(gpu)) return LOST; if (!(condition)) return refuse(gpu); } while (0)
/* A GPU that is starting gives its name, but no reading. */
#define READING(condition) do { NEED(condition); if (gpu->fault == STARTING) return UNKNOWN; } while (0)
#define WHOLE (gpu->parent < 0 && !(gpu->features & MIG))

static int nth_under(int parent, unsigned nth, Gpu **found) {
    for (int at = 0; at < state->gpus; at++)
        if (state->gpu[at].parent == parent && !nth--) { *found = &state->gpu[at]; return OK; }
    return NOT_FOUND;
}

int nvmlInitWithFlags(unsigned flags) {
    close(open_state());
    return state->init_status;
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    Gpu *gpu;
    for (*count = 0; !nth_under(-1, *count, &gpu); ++*count) {}
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { return nth_under(-1, index, gpu) ? INVALID : fault(*gpu); }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) { NEED(1); snprintf(text, size, "%s", gpu->uuid); return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) { NEED(1); snprintf(text, size, "%s", gpu->name); return OK; }
int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *minor) { NEED(gpu->parent < 0); *minor = gpu->minor; return OK; }

int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *mode, unsigned *pending) { NEED(1); *mode = *pending = !WHOLE; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned index, Gpu **part) { return nth_under(gpu - state->gpu, index, part); }
int nvmlDeviceGetGpuInstanceId(Gpu *gpu, unsigned *id) { NEED(gpu->parent >= 0); *id = gpu - state->gpu; return OK; }
int nvmlDeviceGetAttributes_v2(Gpu *gpu, unsigned *fields) { NEED(gpu->parent >= 0); fields[6] = fields[7] = gpu->slices; return OK; }

/* The driver renews it every 200 ms. */
static double kernels_busy_pct(Gpu *gpu) {
    static double then, before, pct;
    if (now() - then > .19) {
        pct = 100 * (gpu->busy_s - before) / (now() - then);
        then = now(), before = gpu->busy_s;
    }
    return pct;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *rates) {
    READING(WHOLE);
    if (!(gpu->features & GPM)) advance(gpu);
    rates[0] = gpu->features & KERNELS ? kernels_busy_pct(gpu) + .5 : row(gpu)[BUSY] + summed(gpu).busy;
    if (rates[0] > 100) rates[0] = 100;
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, uint64_t *bytes) {
    READING(!(gpu->features & NO_MEMORY));
    bytes[0] = row(gpu)[TOTAL] * MIB;
    bytes[2] = (row(gpu)[USED] + row(gpu)[RESERVED]) * MIB;
    return OK;
}
#if DRIVER >= 510
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, uint64_t *bytes) {
    READING(gpu->features & MEMORY_V2 && !(gpu->features & NO_MEMORY));
    if ((unsigned)bytes[0] != (40 | 2 << 24)) return INVALID;
    bytes[1] = row(gpu)[TOTAL] * MIB;
    bytes[2] = row(gpu)[RESERVED] * MIB;
    bytes[4] = (row(gpu)[USED] + summed(gpu).mib) * MIB;
    return OK;
}
#endif
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *mw) { NEED(gpu->parent < 0); *mw = row(gpu)[AVERAGE_MW]; return OK; }
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *field) {
    READING(gpu->parent < 0);
    for (; count--; field++) {
        field->status = OK;
        if (field->id == 186 && gpu->features & INSTANT_POWER) field->value.small = row(gpu)[INSTANT_MW];
        /* 100 MiB a second out, and 200 in. */
        else if ((field->id | 1) == 139 && gpu->features & NVLINK) field->value.large = now() * 102400 * (field->id - 137);
        else field->status = refuse(gpu);
    }
    return OK;
}
int nvmlDeviceGetClockInfo(Gpu *gpu, int kind, unsigned *mhz) { NEED(1); *mhz = 1980; return OK; }
int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, unsigned *celsius) { NEED(1); *celsius = 61; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, uint64_t *mask) { NEED(1); *mask = gpu->throttle; return OK; }
#if DRIVER >= 535
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, uint64_t *mask) { return nvmlDeviceGetCurrentClocksThrottleReasons(gpu, mask); }
#endif
int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int kind, uint64_t *count) { NEED(1); *count = uncorrected ? 0 : 3; return OK; }

static int list_clients(Gpu *gpu, int mps, unsigned *count, char *out, size_t size) {
    READING(1);
    unsigned room = *count;
    *count = 0;
    for (Client *client = gpu->client; client < gpu->client + gpu->clients; client++) {
        if (client->mps != mps || has_ended(client->pid)) continue;
        Process process = {client->pid + (gpu->features & HOST_PIDS ? 1 << 23 : 0), client->mib * MIB, -1, -1};
        if (*count < room) memcpy(out + *count * size, &process, size);
        ++*count;
    }
    return *count > room ? TOO_SMALL : OK;
}
#define LISTS(version, size) \
    int nvmlDeviceGetComputeRunningProcesses##version(Gpu *gpu, unsigned *count, char *out) { return list_clients(gpu, 0, count, out, size); } \
    int nvmlDeviceGetMPSComputeRunningProcesses##version(Gpu *gpu, unsigned *count, char *out) { return list_clients(gpu, 1, count, out, size); }
LISTS(, 16)
#if DRIVER >= 460
LISTS(_v2, 24)
#endif
#if DRIVER >= 510
/* Early drivers of the 535 series have one more field. */
LISTS(_v3, DRIVER == 535 ? 32 : 24)
#endif

#if DRIVER >= 520
int nvmlGpmQueryDeviceSupport(Gpu *gpu, unsigned *support) { NEED(1); support[1] = gpu->features & GPM; return OK; }
int nvmlGpmSampleAlloc(Sample **sample) { *sample = calloc(1, sizeof **sample); return OK; }
int nvmlGpmSampleFree(Sample *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Gpu *gpu, Sample *sample) { READING(gpu->features & GPM); *sample = (Sample){gpu, advance(gpu), now(), gpu->sm_s}; return OK; }
int nvmlGpmMigSampleGet(Gpu *card, unsigned id, Sample *sample) { return nvmlGpmSampleGet(&state->gpu[id], sample); }
int nvmlGpmMetricsGet(Request *request) {
    static const int columns[62] = {[2] = SM, [3] = OCCUPANCY, [5] = TENSOR, [10] = DRAM, [20] = PCIE_TX, [21] = PCIE_RX,
                                    [60] = LINK_RX, [61] = LINK_TX};
    Gpu *gpu = request->second->gpu;
    long first = request->first->step, last = request->second->step;
    if (request->version != 1 || !gpu || gpu != request->first->gpu || last < first) return INVALID;
    for (Metric *metric = request->metric; metric < request->metric + request->count; metric++) {
        int column = metric->id < 62 ? columns[metric->id] : 0;
        metric->status = !column || (column >= LINK_RX && !(gpu->features & NVLINK)) ? refuse(gpu) : OK;
        gpu->costly_reads += column == TENSOR;
        metric->value = column == DRAM && last == first ? NAN : 0;
        for (long step = first + 1; step <= last; step++) metric->value += row_at(gpu, step)[column] / (last - first);
        if (column == SM && gpu->features & KERNELS)
            metric->value = fmin(100, 100 * (request->second->sm_s - request->first->sm_s) / (request->second->time - request->first->time));
    }
    return OK;
}
#endif
