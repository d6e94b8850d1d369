/* The file that NVML_STANDIN names. gpus.py maps it too, so a test can change the GPUs while they are sampled. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { GPM = 1, INSTANT_POWER = 2, MEMORY_V2 = 4, NVLINK = 8, MIG = 16, SUMS = 32, HOST_PIDS = 64, KERNELS = 128,
       NO_MEMORY = 256 };
enum { GRAPHICS, SM, OCCUPANCY, TENSOR, DRAM, PCIE_TX, PCIE_RX, LINK_RX, LINK_TX, BUSY, USED, RESERVED, TOTAL, AVERAGE_MW,
       INSTANT_MW, COLUMNS };
#define MOST_GPUS 24
#define MIB (1ULL << 20)

typedef struct { int32_t pid, mib, mps, busy; } Client;
typedef struct {
    char uuid[64], name[64];
    double busy_s, sm_s;
    int32_t parent, slices, minor, features, first_row, rows, fault, fault_once, throttle, refusals, costly_reads, clients;
    Client client[64];
} Gpu;
typedef struct { int32_t init_status, gpus; Gpu gpu[MOST_GPUS]; double row[][COLUMNS]; } State;

static State *state;

static int open_state(void) {
    int file = open(getenv("NVML_STANDIN"), O_RDWR);
    state = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return file;
}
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
