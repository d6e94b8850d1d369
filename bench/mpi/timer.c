/* Preloaded into a baseline, this sums the ranks' time in the blocking calls that the hosts make. Rank 0 writes it to
 * BENCH_OUT. */
#include <mpi.h>

#include "counter.h"

static double in_mpi;

#define TIMED(name, parameters, ...)        \
    int name parameters {                   \
        in_mpi -= now();                    \
        int error = P##name(__VA_ARGS__);   \
        in_mpi += now();                    \
        return error;                       \
    }

TIMED(MPI_Barrier, (MPI_Comm c), c)
TIMED(MPI_Allreduce, (const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, MPI_Comm c), a, b, n, t, o, c)
TIMED(MPI_Reduce, (const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, int r, MPI_Comm c), a, b, n, t, o, r, c)
TIMED(MPI_Bcast, (void *a, int n, MPI_Datatype t, int r, MPI_Comm c), a, n, t, r, c)
TIMED(MPI_Allgather, (const void *a, int n, MPI_Datatype t, void *b, int m, MPI_Datatype u, MPI_Comm c), a, n, t, b, m,
      u, c)
TIMED(MPI_Gather, (const void *a, int n, MPI_Datatype t, void *b, int m, MPI_Datatype u, int r, MPI_Comm c), a, n, t, b,
      m, u, r, c)
TIMED(MPI_Scan, (const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, MPI_Comm c), a, b, n, t, o, c)
TIMED(MPI_Wait, (MPI_Request *r, MPI_Status *s), r, s)
TIMED(MPI_Waitany, (int n, MPI_Request *r, int *i, MPI_Status *s), n, r, i, s)
TIMED(MPI_Waitall, (int n, MPI_Request *r, MPI_Status *s), n, r, s)
TIMED(MPI_Send, (const void *a, int n, MPI_Datatype t, int p, int g, MPI_Comm c), a, n, t, p, g, c)
TIMED(MPI_Recv, (void *b, int n, MPI_Datatype t, int p, int g, MPI_Comm c, MPI_Status *s), b, n, t, p, g, c, s)
TIMED(MPI_Sendrecv,
      (const void *a, int n, MPI_Datatype t, int to, int g, void *b, int m, MPI_Datatype u, int from, int h, MPI_Comm c,
       MPI_Status *s),
      a, n, t, to, g, b, m, u, from, h, c, s)

int MPI_Finalize(void) {
    int rank;
    double sum;
    MPI_Barrier(MPI_COMM_WORLD);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Reduce(&in_mpi, &sum, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    FILE *out = rank ? NULL : fopen(getenv("BENCH_OUT"), "w");
    if (out) fprintf(out, "%.6f\n", sum), fclose(out);
    return PMPI_Finalize();
}
