/* The machine's own punctuality: sleeps on a 100 ms grid, and prints the time of each waking in ms. */
#include <stdio.h>
#include <time.h>

int main(void) {
    struct timespec due, now;
    clock_gettime(CLOCK_MONOTONIC, &due);
    for (;;) {
        due.tv_nsec += 100000000;
        due.tv_sec += due.tv_nsec / 1000000000;
        due.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        clock_gettime(CLOCK_MONOTONIC, &now);
        printf("%lld\n", now.tv_sec * 1000LL + now.tv_nsec / 1000000);
        fflush(stdout);
    }
}
