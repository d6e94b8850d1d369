/* A guest counts its work in a file that its rank can read. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    double work;
    int pid;
} Counter;

static inline Counter *counter_of(int rank) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", getenv("BENCH_COUNTERS"), rank);
    return mmap(NULL, sizeof(Counter), PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* About a microsecond in registers. */
static inline double compute(double x) {
    for (int nth = 0; nth < 500; nth++) x = x * 0.999999 + 0.5;
    return x;
}
