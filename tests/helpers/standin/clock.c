/* Preloaded, it moves the wall clock, and only that, by the seconds in the file that CLOCK_STEP names.
 * libfaketime breaks Python's sleep when told to leave the monotonic clock alone. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time), step = 0;
    FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("CLOCK_STEP"), "r") : NULL;
    if (file) {
        if (fscanf(file, "%d", &step) == 1) time->tv_sec += step;
        fclose(file);
    }
    return status;
}
