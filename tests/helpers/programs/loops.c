/* Rank 1 tests in loops for messages that rank 0 sends late. Only the first four loops do nothing else. */
#include <mpi.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define TEST MPI_Test(&request, &done, MPI_STATUS_IGNORE)
#define LOOP(name, ...)                                             \
    static __attribute__((noinline)) long name(void) {              \
        int done = 0, word;                                         \
        long count = 0;                                             \
        MPI_Request request;                                        \
        MPI_Irecv(&word, 1, MPI_INT, 0, 0, WORLD, &request);        \
        __VA_ARGS__;                                                \
        MPI_Recv(&word, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE); \
        MPI_Wait(&request, MPI_STATUS_IGNORE);                      \
        return count;                                               \
    }

long total;
volatile int stop, tag = 1, heartbeat;

static __attribute__((noinline)) int work_and_test(MPI_Request *request, int *done) {
    return total++, MPI_Test(request, done, MPI_STATUS_IGNORE);
}

LOOP(test, while (!done) TEST)
LOOP(checked, do if (TEST != MPI_SUCCESS) return 1; while (!done))
LOOP(testall, while (!done) MPI_Testall(1, &request, &done, MPI_STATUSES_IGNORE))
LOOP(iprobe, while (!done) MPI_Iprobe(0, 1, WORLD, &done, MPI_STATUS_IGNORE))
LOOP(counts, while (!done) TEST, count++)
LOOP(adds, while (!done) TEST, total++)
LOOP(stops, while (!done && !stop) TEST)
LOOP(beats, while (!done) heartbeat = 1, TEST)
LOOP(rereads, while (!done) MPI_Iprobe(0, tag, WORLD, &done, MPI_STATUS_IGNORE))
LOOP(helped, while (!done) work_and_test(&request, &done))
LOOP(times_out, for (double end = MPI_Wtime() + 60; !done && MPI_Wtime() < end;) TEST)
LOOP(uncounted, while (!done) MPI_Testany(1, &request, &word, &done, MPI_STATUS_IGNORE))

#define TEN(code) code code code code code code code code code code

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
#define RUN(name)                                                                                       \
    for (int step = 0; step < 3; step++) {                                                              \
        MPI_Barrier(WORLD);                                                                             \
        if (rank) total += name();                                                                      \
        else usleep(40000), MPI_Send(&rank, 1, MPI_INT, 1, 0, WORLD), MPI_Send(&rank, 1, MPI_INT, 1, 1, WORLD); \
    }
    RUN(test) RUN(checked) RUN(testall) RUN(iprobe) RUN(counts) RUN(adds) RUN(stops) RUN(times_out)
    RUN(beats) RUN(rereads) RUN(helped)
    /* More call sites than a rank keeps. */
    TEN(TEN(TEN(MPI_Barrier(MPI_COMM_SELF);) MPI_Barrier(MPI_COMM_SELF);))
    RUN(uncounted)
    return MPI_Finalize();
}
