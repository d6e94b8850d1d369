/* guest compute|stream: works for ever, in registers or through 384 MiB of memory. */
#include <string.h>

#include "counter.h"

enum { LENGTH = 16 << 20, PIECE = 1024 };
static double a[LENGTH], b[LENGTH], c[LENGTH];

int main(int argc, char **argv) {
    volatile Counter *counter = counter_of(atoi(getenv("FALLOW_RANK")));
    counter->pid = getpid();
    int streams = !strcmp(argv[argc - 1], "stream");
    for (long nth = 0; streams && nth < LENGTH; nth++) a[nth] = b[nth] = c[nth] = (double)nth;
    volatile double x = 1;
    for (long at = 0;; at = (at + PIECE) % LENGTH, counter->work++) {
        for (long nth = at; streams && nth < at + PIECE; nth++) a[nth] = b[nth] + 3 * c[nth];
        x = streams ? a[at] : compute(x);
    }
}
