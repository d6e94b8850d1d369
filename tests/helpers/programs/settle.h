/* Over TCP, MPICH 4.0 often hangs in MPI_Finalize, with or without Fallow, unless all ranks have just talked to all
 * and none is still in another call. */
static void settle(void) {
    int out[8] = {0}, in[8];
    if (!getenv("UCX_TLS")) return;
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, MPI_COMM_WORLD);
    usleep(200000);
}
