/* A stand-in for libnvidia-ml.so.1. It plays recorded rows, and fails on demand.
 *
 * NVML_STANDIN names a file that gpus.py maps too, so a test can change the GPUs while they are sampled.
 * A card moves on by one row at each new GPM sample, or at each reading of its busy time if it has no GPM.
 * With SUMS, the memory and busy time of its live clients are added to the row's. */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15 };
enum { NO_FAULT, HANG, CRASH, FALL_OFF };
enum { GPM = 1, INSTANT_POWER = 2, MEMORY_V2 = 4, NVLINK = 8, MIG = 16, SUMS = 32, HOST_PIDS = 64 };
enum { GRAPHICS, SM, OCCUPANCY, TENSOR, DRAM, PCIE_TX, PCIE_RX, LINK_RX, LINK_TX, BUSY, USED, RESERVED, TOTAL, AVERAGE_MW,
       INSTANT_MW, COLUMNS };
#define MOST_GPUS 24
#define MIB (1ULL << 20)

typedef struct { int32_t pid, mib, mps, busy; } Client;
typedef struct {
    char uuid[64], name[64];
    int32_t parent, slices, minor, features, first_row, rows, fault, fault_once, throttle, refusals, costly_reads, clients;
    Client client[64];
} Gpu;
typedef struct { int32_t init_status, gpus; Gpu gpu[MOST_GPUS]; double row[][COLUMNS]; } State;
typedef struct { Gpu *gpu; long step; } Sample;
typedef struct { unsigned id; int status; double value; char *description[3]; } Metric;
typedef struct { unsigned version, count; Sample *first, *second; Metric metric[]; } Request;
typedef struct { uint32_t id, scope; int64_t time, latency; int type, status; union { unsigned small; uint64_t large; } value; } Field;
typedef struct { unsigned pid; uint64_t bytes; unsigned instance, compute_instance; } Process;

static State *state;
static long steps[MOST_GPUS];
static double stepped[MOST_GPUS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}
/* An id past the kernel's range stands for one of the host, as seen from a container. */
static int has_ended(int pid) { return pid <= 1 << 22 && getpgid(pid) < 0; }
static Client summed(Gpu *gpu) {
    Client sum = {0};
    for (Client *client = gpu->client; gpu->features & SUMS && client < gpu->client + gpu->clients; client++)
        if (!has_ended(client->pid)) { sum.mib += client->mib; sum.busy += client->busy; }
    return sum;
}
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
#define WHOLE (gpu->parent < 0 && !(gpu->features & MIG))

static int nth_under(int parent, unsigned nth, Gpu **found) {
    for (int at = 0; at < state->gpus; at++)
        if (state->gpu[at].parent == parent && !nth--) { *found = &state->gpu[at]; return OK; }
    return NOT_FOUND;
}

int nvmlInitWithFlags(unsigned flags) {
    int file = open(getenv("NVML_STANDIN"), O_RDWR);
    state = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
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

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *rates) {
    NEED(WHOLE);
    if (!(gpu->features & GPM)) advance(gpu);
    rates[0] = row(gpu)[BUSY] + summed(gpu).busy;
    if (rates[0] > 100) rates[0] = 100;
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, uint64_t *bytes) {
    NEED(1);
    bytes[0] = row(gpu)[TOTAL] * MIB;
    bytes[2] = (row(gpu)[USED] + row(gpu)[RESERVED]) * MIB;
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, uint64_t *bytes) {
    NEED(gpu->features & MEMORY_V2);
    if ((unsigned)bytes[0] != (40 | 2 << 24)) return INVALID;
    bytes[1] = row(gpu)[TOTAL] * MIB;
    bytes[2] = row(gpu)[RESERVED] * MIB;
    bytes[4] = (row(gpu)[USED] + summed(gpu).mib) * MIB;
    return OK;
}
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *mw) { NEED(gpu->parent < 0); *mw = row(gpu)[AVERAGE_MW]; return OK; }
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *field) {
    NEED(gpu->parent < 0);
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
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, uint64_t *mask) { NEED(1); *mask = gpu->throttle; return OK; }
int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int kind, uint64_t *count) { NEED(1); *count = uncorrected ? 0 : 3; return OK; }

static int list_clients(Gpu *gpu, int mps, unsigned *count, Process *out) {
    NEED(1);
    unsigned room = *count;
    *count = 0;
    for (Client *client = gpu->client; client < gpu->client + gpu->clients; client++) {
        if (client->mps != mps || has_ended(client->pid)) continue;
        if (*count < room) out[*count] = (Process){client->pid + (gpu->features & HOST_PIDS ? 1 << 23 : 0), client->mib * MIB};
        ++*count;
    }
    return *count > room ? TOO_SMALL : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *out) { return list_clients(gpu, 0, count, out); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *out) { return list_clients(gpu, 1, count, out); }

int nvmlGpmQueryDeviceSupport(Gpu *gpu, unsigned *support) { NEED(1); support[1] = gpu->features & GPM; return OK; }
int nvmlGpmSampleAlloc(Sample **sample) { *sample = calloc(1, sizeof **sample); return OK; }
int nvmlGpmSampleFree(Sample *sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Gpu *gpu, Sample *sample) { NEED(gpu->features & GPM); *sample = (Sample){gpu, advance(gpu)}; return OK; }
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
    }
    return OK;
}
