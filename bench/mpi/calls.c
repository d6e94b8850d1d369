/* Under Fallow, on two ranks: for each kind of call, the median nanoseconds of a call straight to MPI, and the
 * quartiles of what a call through the library takes more, over pairs of blocks. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

#include "counter.h"

enum { PAIRS = 201, TIMES = 1000, KINDS = 6 };
static const char *names[KINDS] = {"Barrier, one rank",     "Allreduce", "Sendrecv", "Send, Recv",
                                   "Irecv, Isend, Waitall", "Iprobe"};
static const int calls[KINDS] = {1, 1, 1, 2, 3, 1};
static int rank;

static double block(void *from, int kind) {
#define FIND(name) __typeof__(&MPI_##name) name = dlsym(from, "MPI_" #name);
    FIND(Barrier)
    FIND(Allreduce) FIND(Sendrecv) FIND(Send) FIND(Recv) FIND(Irecv) FIND(Isend) FIND(Waitall) FIND(Iprobe)
        MPI_Comm world = MPI_COMM_WORLD;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int out = 1, in, other = 1 - rank;
    Barrier(world);
    double start = now();
    for (int nth = 0; nth < TIMES; nth++) {
        if (kind == 0) Barrier(MPI_COMM_SELF);
        if (kind == 1) Allreduce(&out, &in, 1, MPI_INT, MPI_SUM, world);
        if (kind == 2) Sendrecv(&out, 1, MPI_INT, other, 0, &in, 1, MPI_INT, other, 0, world, statuses);
        if (kind == 3 && rank)
            Recv(&in, 1, MPI_INT, other, 0, world, statuses), Send(&out, 1, MPI_INT, other, 0, world);
        if (kind == 3 && !rank)
            Send(&out, 1, MPI_INT, other, 0, world), Recv(&in, 1, MPI_INT, other, 0, world, statuses);
        if (kind == 4)
            Irecv(&in, 1, MPI_INT, other, 0, world, requests), Isend(&out, 1, MPI_INT, other, 0, world, requests + 1);
        if (kind == 4) Waitall(2, requests, statuses);
        if (kind == 5) Iprobe(other, 1, world, &in, statuses);
    }
    return (now() - start) * 1e9 / TIMES / calls[kind];
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int argc, char **argv) {
    Dl_info mpi;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &mpi);
    void *straight = dlopen(mpi.dli_fname, RTLD_LAZY);
    for (int kind = 0; kind < KINDS; kind++) {
        double base[PAIRS], more[PAIRS];
        for (int pair = 0; pair < PAIRS; pair++) {
            double through = pair % 2 ? block(RTLD_DEFAULT, kind) : 0;
            base[pair] = block(straight, kind);
            more[pair] = (pair % 2 ? through : block(RTLD_DEFAULT, kind)) - base[pair];
        }
        qsort(base, PAIRS, sizeof *base, ascending), qsort(more, PAIRS, sizeof *more, ascending);
        if (!rank)
            printf("%s|%f|%f|%f|%f\n", names[kind], base[PAIRS / 2], more[PAIRS / 4], more[PAIRS / 2],
                   more[3 * PAIRS / 4]);
    }
    return MPI_Finalize();
}
