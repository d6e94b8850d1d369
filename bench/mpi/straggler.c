/* straggler WAIT_US PERIOD STEPS: at each step all ranks compute for half the mean wait, and a random one for a half to
 * one and a half waits more. Two ranks then wait a third of their time. The draws repeat every PERIOD steps. */
#include <mpi.h>

#include "counter.h"

int main(int argc, char **argv) {
    int rank, size, period = atoi(argv[2]);
    double x = 1, sum, fastest = 1, in_mpi = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int nth = 0; nth < 200; nth++) {
        double from = now();
        for (int unit = 0; unit < 100; unit++) x = compute(x);
        double each = (now() - from) / 100;
        if (each < fastest) fastest = each;
    }
    /* Separate runs must do the same work, so the caller may fix it. */
    double units = atof(argv[1]) / 1e6 / (argc > 4 ? atof(argv[4]) : fastest), start = now();
    MPI_Bcast(&units, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    for (int step = 0; step < atoi(argv[3]); step++) {
        if (step % period == 0) srand48(1);
        double extra = 0.5 + drand48();
        for (long unit = (long)(units * (0.5 + extra * (lrand48() % size == rank))); unit > 0; unit--) x = compute(x);
        in_mpi -= now();
        MPI_Allreduce(&x, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        in_mpi += now();
    }
    MPI_Reduce(&in_mpi, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank) printf("%.9f %.12f %.9f\n", now() - start, fastest, sum);
    return MPI_Finalize();
}
