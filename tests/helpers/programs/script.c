/* The calls that every binding's program makes, on two ranks. This one is compiled as C and as C++. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, flag, in = 0, total = 0;
    MPI_Comm world = MPI_COMM_WORLD, part;
    MPI_Request requests[2];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank);
    int other = 1 - rank, out = rank + 1;
    for (int nth = 0; nth < 3; nth++) MPI_Barrier(world);
    for (int nth = 0; nth < 4; nth++) in = out, MPI_Bcast(&in, 1, MPI_INT, 1, world), total += in;
    for (int nth = 0; nth < 5; nth++) MPI_Allreduce(&out, &in, 1, MPI_INT, MPI_SUM, world), total += in;
    for (int nth = 0; nth < 6; nth++)
        MPI_Sendrecv(&out, 1, MPI_INT, other, 0, &in, 1, MPI_INT, other, 0, world, MPI_STATUS_IGNORE), total += in;
    for (int nth = 0; nth < 7; nth++) {
        MPI_Irecv(&in, 1, MPI_INT, other, 1, world, &requests[0]);
        MPI_Isend(&out, 1, MPI_INT, other, 1, world, &requests[1]);
        MPI_Status statuses[2];
        MPI_Waitall(2, requests, statuses), total += in;
    }
    MPI_Send(&out, 1, MPI_INT, other, 2, world);
    MPI_Probe(other, 2, world, MPI_STATUS_IGNORE);
    MPI_Iprobe(other, 2, world, &flag, MPI_STATUS_IGNORE);
    MPI_Recv(&in, 1, MPI_INT, other, 2, world, MPI_STATUS_IGNORE), total += in;
    MPI_Test(&requests[0], &flag, MPI_STATUS_IGNORE);
    MPI_Comm_split(world, 0, other, &part);
    MPI_Reduce(&out, &in, 1, MPI_INT, MPI_SUM, 1, part), total += in;
    if (rank == 0) printf("%d\n", total);
    return MPI_Finalize();
}
