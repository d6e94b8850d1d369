/* Preloaded in front of Fallow's library, this cuts one run into blocks of BENCH_LENGTH calls of MPI_Allreduce. In each
 * round, in random order, one block goes through Fallow with the guest running, and two go straight to MPI with the
 * guest stopped. Then a twin of each guest runs alone for a moment. Rank 0 appends a line for each round to BENCH_OUT.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "counter.h"

enum { FALLOW, BASELINE, BASELINE_AGAIN, ARMS, ALONE_US = 20000 };
enum { SECONDS, IN_MPI, WORK, FIGURES };
static void *library;
static int rank, size, arm = FALLOW, order[ARMS] = {FALLOW, BASELINE, BASELINE_AGAIN}, place = -1;
static long length, left;
static double started, in_mpi, work_before, figures[ARMS][FIGURES];
static volatile Counter nobody, *guest = &nobody, *twin = &nobody;

static int open_mpi(struct dl_phdr_info *module, size_t bytes, void *unused) {
    (void)bytes, (void)unused;
    if (strstr(module->dlpi_name, "/libmpi.so") || strstr(module->dlpi_name, "/libmpich.so"))
        library = dlopen(module->dlpi_name, RTLD_LAZY);
    return !!library;
}

#define FOUND(handle, name) ({ static __typeof__(&name) known; known ?: (known = dlsym(handle, #name)); })
#define REAL(name) FOUND(library, name)
#define NEXT(name) FOUND(RTLD_NEXT, name)

static void let_run(volatile Counter *whom, int run) {
    if (whom->pid) kill(whom->pid, run ? SIGCONT : SIGSTOP);
}

/* The adaptive strategy stops its guests itself. */
static void let_guest(int run) {
    if (getenv("BENCH_STOPS")) let_run(guest, run);
}

/* Over all rounds so far: one stalled moment would give a low rate, and so too much reclaimed. */
static double rate_alone(void) {
    static double work, seconds;
    for (int turn = 0; twin->pid && turn < size; turn++) {
        REAL(MPI_Barrier)(MPI_COMM_WORLD);
        let_run(twin, turn == rank);
        usleep(ALONE_US / 10);
        double from = now(), done = twin->work;
        usleep(ALONE_US);
        if (turn == rank) work += twin->work - done, seconds += now() - from;
        let_run(twin, 0);
    }
    return work ? work / seconds : 1;
}

/* A guest runs only once its rank has slept. It then sets itself up outside MPI, where Fallow learns nothing of it. */
static void start_guests(void) {
    char command[4096];
    snprintf(command, sizeof command, "FALLOW_RANK=%d %s &", size + rank, getenv("BENCH_GUEST"));
    guest = counter_of(rank), twin = counter_of(size + rank);
    if (system(command)) abort();
    while (!twin->work) usleep(1000);
    let_run(twin, 0);
    for (int turn = 0, all = 0; !all; turn++) {
        if (turn % size == rank) usleep(5000);
        NEXT(MPI_Allreduce)(&(int){guest->pid}, &all, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    }
    while (!guest->work) let_run(guest, 1), usleep(1000);
    if (!getenv("BENCH_STOPS")) let_run(guest, 0);
    REAL(MPI_Barrier)(MPI_COMM_WORLD);
}

static void end_round(void) {
    double rate = rate_alone(), sums[ARMS][FIGURES];
    for (int each = 0; each < ARMS; each++) figures[each][WORK] /= rate, figures[each][SECONDS] /= size;
    REAL(MPI_Reduce)(figures, sums, ARMS * FIGURES, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    FILE *out = rank ? NULL : fopen(getenv("BENCH_OUT"), "a");
    for (int nth = 0; out && nth < ARMS * FIGURES; nth++) fprintf(out, "%.9f ", sums[nth / FIGURES][nth % FIGURES]);
    if (out) fputc('\n', out), fclose(out);
}

static void next_block(void) {
    static unsigned seed;
    if (place < 0) seed = (unsigned)atoi(getenv("BENCH_SEED"));
    figures[arm][SECONDS] = now() - started, figures[arm][IN_MPI] = in_mpi,
    figures[arm][WORK] = guest->work - work_before;
    let_guest(0);
    if (++place == ARMS) end_round(), place = 0;
    for (int nth = ARMS - 1; !place && nth; nth--) {
        int other = rand_r(&seed) % (nth + 1), kept = order[nth];
        order[nth] = order[other], order[other] = kept;
    }
    arm = order[place], left = length;
    NEXT(MPI_Pcontrol)(arm == FALLOW);
    let_guest(arm == FALLOW);
    REAL(MPI_Barrier)(MPI_COMM_WORLD);
    in_mpi = 0, work_before = guest->work, started = now();
}

int MPI_Init(int *argc, char ***argv) {
    int error = NEXT(MPI_Init)(argc, argv);
    dl_iterate_phdr(open_mpi, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    length = atol(getenv("BENCH_LENGTH")), left = atol(getenv("BENCH_SKIP"));
    if (getenv("BENCH_GUEST")) start_guests();
    return error;
}

int MPI_Finalize(void) {
    if (twin->pid) kill(twin->pid, SIGKILL);
    return NEXT(MPI_Finalize)();
}

/* Fallow is reached by a tail call, so that it sees the program's own call sites. */
#define TIMED(name, ...)                      \
    ({                                        \
        double from = now();                  \
        int error_ = REAL(name)(__VA_ARGS__); \
        in_mpi += now() - from;               \
        error_;                               \
    })
#define SWITCH(name, ...) (arm == FALLOW ? NEXT(name)(__VA_ARGS__) : TIMED(name, __VA_ARGS__))
#define STRAIGHT(name, ...) (arm == FALLOW ? NEXT(name) : REAL(name))(__VA_ARGS__)

__attribute__((noinline)) static int last_of_block(const void *a, void *b, int n, MPI_Datatype t, MPI_Op o,
                                                   MPI_Comm c) {
    int error = SWITCH(MPI_Allreduce, a, b, n, t, o, c);
    next_block();
    return error;
}

int MPI_Allreduce(const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, MPI_Comm c) {
    return --left ? SWITCH(MPI_Allreduce, a, b, n, t, o, c) : last_of_block(a, b, n, t, o, c);
}

int MPI_Barrier(MPI_Comm c) { return SWITCH(MPI_Barrier, c); }
int MPI_Wait(MPI_Request *r, MPI_Status *s) { return SWITCH(MPI_Wait, r, s); }
int MPI_Waitany(int n, MPI_Request *r, int *i, MPI_Status *s) { return SWITCH(MPI_Waitany, n, r, i, s); }
int MPI_Send(const void *a, int n, MPI_Datatype t, int p, int g, MPI_Comm c) {
    return SWITCH(MPI_Send, a, n, t, p, g, c);
}

int MPI_Irecv(void *b, int n, MPI_Datatype t, int p, int g, MPI_Comm c, MPI_Request *r) {
    return STRAIGHT(MPI_Irecv, b, n, t, p, g, c, r);
}

int MPI_Sendrecv(const void *a, int n, MPI_Datatype t, int to, int g, void *b, int m, MPI_Datatype u, int from_, int h,
                 MPI_Comm c, MPI_Status *s) {
    return SWITCH(MPI_Sendrecv, a, n, t, to, g, b, m, u, from_, h, c, s);
}
