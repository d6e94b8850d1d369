/* cases NAME [ARGUMENT...]: small programs with a known answer. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define NO_STATUS MPI_STATUS_IGNORE
enum { LARGE = 1 << 20 };
static int rank, size;
static char **words;
static double out[LARGE], in[LARGE];

static int is(int nth, const char *word) { return !strcmp(words[nth], word); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (double)(time.tv_sec % 100000) + (double)time.tv_nsec / 1e9;
}

/* Sums whose last bits depend on the order of adding. */
static void sums(void) {
    uint64_t hash = 0;
    srand48(rank + 1);
    for (int step = 0; step < atoi(words[2]); step++) {
        int n = (int[]){1, 50, 5000}[step % 3];
        for (int nth = 0; nth < n * size; nth++) out[nth] = (drand48() - 0.5) * (double)(1 << lrand48() % 20);
        if (step % size == rank) usleep(600);
        if (step % 4 == 3) MPI_Reduce_scatter_block(out, in, n, MPI_DOUBLE, MPI_SUM, WORLD);
        else if (step % 4 == 2) MPI_Reduce(out, in, n, MPI_DOUBLE, MPI_SUM, 0, WORLD);
        else MPI_Allreduce(out, in, n, MPI_DOUBLE, MPI_SUM, WORLD);
        for (unsigned char *at = (unsigned char *)in; at < (unsigned char *)(in + n); at++)
            hash = hash * 1099511628211u ^ *at;
    }
    if (!rank) printf("%016lx\n", hash);
}

/* Rank 1 reaches the collective only if rank 0, waiting there, takes its message. */
static void pending(void) {
    for (int step = 0; step < 6; step++) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank == 0) MPI_Irecv(in, LARGE, MPI_DOUBLE, 1, 0, WORLD, &request);
        if (rank == 1) usleep(20000), out[LARGE - 1] = step, MPI_Ssend(out, LARGE, MPI_DOUBLE, 0, 0, WORLD);
        step % 2 ? MPI_Barrier(WORLD) : MPI_Bcast(out, 1, MPI_DOUBLE, 1, WORLD);
        MPI_Wait(&request, NO_STATUS);
    }
    if (!rank) printf("%g\n", in[LARGE - 1]);
}

/* A root may leave a broadcast early, and a rank one of nothing, and the library must not hold them back. */
static void early(void) {
    if (rank == 1) MPI_Recv(in, 1, MPI_DOUBLE, 0, 0, WORLD, NO_STATUS);
    MPI_Bcast(out, 1, MPI_DOUBLE, 0, WORLD);
#ifdef OPEN_MPI
    MPI_Allreduce(out, in, 0, MPI_DOUBLE, MPI_SUM, WORLD);
#endif
    MPI_Reduce(out, in, 1, MPI_DOUBLE, MPI_SUM, 1, WORLD);
    if (rank == 0) MPI_Send(out, 1, MPI_DOUBLE, 1, 0, WORLD), puts("passed");
}

/* On three ranks. Rank 2 comes only once rank 1 has left, and rank 1 can leave only if the root takes its data. */
static void served(void) {
    int counts[] = {0, LARGE / 2, 1}, places[] = {0, 0, LARGE / 2};
    MPI_Barrier(WORLD);
    if (rank == 1) usleep(500000);
    if (rank == 2) MPI_Recv(in, 1, MPI_DOUBLE, 1, 0, WORLD, NO_STATUS);
    MPI_Gatherv(out, counts[rank], MPI_DOUBLE, in, counts, places, MPI_DOUBLE, 0, WORLD);
    if (rank == 1) MPI_Send(out, 1, MPI_DOUBLE, 2, 0, WORLD);
    if (rank == 0) puts("passed");
}

static void meet(const char *call, int late) {
    MPI_Request request;
    int done = 0, ones[] = {1, 1}, places[] = {0, 1};
    if (!strcmp(call, "allreduce")) MPI_Allreduce(out, in, 1, MPI_DOUBLE, MPI_SUM, WORLD); /* the late line */
    else if (!strcmp(call, "bcast")) MPI_Bcast(out, 1, MPI_DOUBLE, late, WORLD);
    else if (!strcmp(call, "scatterv")) MPI_Scatterv(out, ones, places, MPI_DOUBLE, in, 1, MPI_DOUBLE, late, WORLD);
    else if (!strcmp(call, "reduce")) MPI_Reduce(out, in, 1, MPI_DOUBLE, MPI_SUM, 1 - late, WORLD);
    else if (!strcmp(call, "gather")) MPI_Gather(out, 1, MPI_DOUBLE, in, 1, MPI_DOUBLE, 1 - late, WORLD);
    else if (!strcmp(call, "gatherv")) MPI_Gatherv(out, 1, MPI_DOUBLE, in, ones, places, MPI_DOUBLE, 1 - late, WORLD);
    else if (!strcmp(call, "alltoallv")) MPI_Alltoallv(out, ones, places, MPI_DOUBLE, in, ones, places, MPI_DOUBLE, WORLD);
    else if (!strcmp(call, "scan")) MPI_Scan(out, in, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    else if (!strcmp(call, "exscan")) MPI_Exscan(out, in, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    else if (rank == late) MPI_Send(out, 1, MPI_DOUBLE, 1 - rank, 0, WORLD);
    else if (!strcmp(call, "recv")) MPI_Recv(in, 1, MPI_DOUBLE, late, 0, WORLD, NO_STATUS);
    else if (MPI_Irecv(in, 1, MPI_DOUBLE, late, 0, WORLD, &request), !strcmp(call, "wait"))
        MPI_Wait(&request, NO_STATUS);
    else while (!done) MPI_Test(&request, &done, NO_STATUS);
}

/* A word that both ranks see, without a call that would be in the profile. */
static _Atomic int *shared_word(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s.word", words[0]);
    int file = open(path, O_RDWR | O_CREAT, 0666);
    if (ftruncate(file, sizeof(int))) abort();
    return mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static double time_without_core(void) {
    double delay;
    FILE *file = fopen("/proc/self/schedstat", "r");
    if (fscanf(file, "%*s %lf", &delay) != 1) abort();
    fclose(file);
    return delay / 1e9;
}

/* late CALL RANK|moving STEPS MICROSECONDS [until FILE | stall MICROSECONDS], on two ranks. It goes on until the file
 * is there, or rank 1 stalls once. A delay begins when the other rank has come, so each step has its wait however
 * the ranks are scheduled. Prints what `Own` in ../launches.py reads. */
static void late(void) {
    enum { NOT_COME, MORE, LAST } next = MORE;
    double began = now(), queued = time_without_core(), before_last = 0, in_call = 0;
    double *came = in + LARGE / 2, *last = out + LARGE / 2;
    const char *file = words[6] && is(6, "until") ? words[7] : NULL;
    _Atomic int *word = shared_word();
    int steps = 0;
    srand48(1);
    if (rank == 1 && words[6] && is(6, "stall")) usleep((useconds_t)atoi(words[7]));
    for (; next == MORE; steps++) {
        int who = is(3, "moving") ? (int)(lrand48() % size) : atoi(words[3]);
        if (rank == who) {
            while (!(next = atomic_exchange(word, NOT_COME))) usleep(100);
            usleep((useconds_t)atoi(words[5]));
        } else {
            *word = next = steps + 1 < atoi(words[4]) || (file && access(file, F_OK)) ? MORE : LAST;
        }
        came[steps] = now();
        meet(words[2], who);
        in_call += now() - came[steps];
    }
    double outside = now() - began - in_call, all[2][4];
    queued = time_without_core() - queued;
    MPI_Allreduce(came, last, steps, MPI_DOUBLE, MPI_MAX, WORLD);
    for (int step = 0; step < steps; step++) before_last += last[step] - came[step];
    MPI_Gather((double[]){before_last, in_call, outside, queued}, 4, MPI_DOUBLE, all, 4, MPI_DOUBLE, 0, WORLD);
    if (rank) return;
    printf("[%d, %f, %f, [%f, %f], [%f, %f]]\n", steps, all[0][0] + all[1][0], all[0][1] + all[1][1], all[0][2],
           all[1][2], all[0][3], all[1][3]);
}

static void bulk(void) {
    for (int step = 0; step < 40; step++)
        MPI_Sendrecv(out, LARGE, MPI_DOUBLE, 1 - rank, 0, in, LARGE, MPI_DOUBLE, 1 - rank, 0, WORLD, NO_STATUS);
}

static void many(void) {
    for (int step = 0; step < atoi(words[2]); step++) MPI_Barrier(WORLD);
}

static void *thread(void *comm) {
    long sum = 0;
    for (long step = 0, got; step < 30; step++) {
        if (step % 2 == rank) usleep(700);
        MPI_Allreduce(&step, &got, 1, MPI_LONG, MPI_SUM, *(MPI_Comm *)comm), sum += got;
        MPI_Sendrecv(&step, 1, MPI_LONG, 1 - rank, 0, &got, 1, MPI_LONG, 1 - rank, 0, *(MPI_Comm *)comm, NO_STATUS),
            sum += got;
    }
    return (void *)sum;
}

static void threads(void) {
    MPI_Comm comms[3];
    pthread_t ids[3];
    long total = 0;
    for (int nth = 0; nth < 3; nth++) MPI_Comm_dup(WORLD, &comms[nth]);
    for (int nth = 0; nth < 3; nth++) pthread_create(&ids[nth], NULL, thread, &comms[nth]);
    for (int nth = 0; nth < 3; nth++) {
        void *sum;
        pthread_join(ids[nth], &sum), total += (long)sum;
    }
    if (!rank) printf("%ld\n", total);
}

static void burn(void) {
    struct timespec used = {0};
    while (used.tv_nsec < 150000000 && !used.tv_sec) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
}

static void *burn_and_stay(void *unused) {
    for (burn();;) pause();
}

static void *send_when_there(void *file) {
    while (access(file, F_OK)) usleep(20000);
    MPI_Send(out, 1, MPI_DOUBLE, 0, 0, WORLD);
    return NULL;
}

/* hybrid FILE, on one rank: two threads compute, and then all wait until the file is there. */
static void hybrid(void) {
    pthread_t worker, sender;
    pthread_create(&worker, NULL, burn_and_stay, NULL), pthread_create(&sender, NULL, send_when_there, words[2]);
    burn();
    MPI_Recv(in, 1, MPI_DOUBLE, 0, 0, WORLD, NO_STATUS);
    pthread_join(sender, NULL);
}

/* Prints whether the rank may still use the same cores after each wait. */
static void unbound(void) {
    cpu_set_t before, after;
    int is_same = !sched_getaffinity(0, sizeof before, &before);
    for (int step = 0; step < 40; step++) {
        if (step % size == rank) usleep(3000);
        MPI_Barrier(WORLD);
        is_same &= !sched_getaffinity(0, sizeof after, &after) && CPU_EQUAL(&before, &after);
    }
    puts(is_same ? "same" : "changed");
}

static void tests_for_ever(void) {
    int done = 0;
    MPI_Request request;
    MPI_Irecv(in, 1, MPI_DOUBLE, 1 - rank, 0, WORLD, &request);
    while (!done) MPI_Test(&request, &done, NO_STATUS);
}

static void two_barriers(void) {
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    MPI_Barrier(rank ? other : WORLD);
}

/* Rank 0 comes late to MPI_Finalize. */
static void last(void) {
    MPI_Allreduce(out, in, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    if (!rank) usleep(30000);
}

static void print_class(int error) {
    int class;
    MPI_Error_class(error, &class);
    if (!rank) printf("%d ", class);
}

/* Only this communicator returns its errors. Any that strayed to another would end the job. */
static void errors(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    print_class(MPI_Send(out, 1, MPI_DOUBLE, size, 0, comm));
    print_class(MPI_Recv(in, -1, MPI_DOUBLE, 0, 0, comm, NO_STATUS));
    print_class(MPI_Bcast(in, 1, MPI_DOUBLE, size, comm));
    print_class(MPI_Allreduce(out, in, 1, MPI_DATATYPE_NULL, MPI_SUM, comm));
    print_class(MPI_Sendrecv(out, 1, MPI_DOUBLE, size, 0, in, 1, MPI_DOUBLE, 0, 0, comm, NO_STATUS));
    print_class(MPI_Probe(size, 0, comm, NO_STATUS));
    print_class(rank ? MPI_Send(out, 2, MPI_DOUBLE, 0, 0, comm) : MPI_Recv(in, 1, MPI_DOUBLE, 1, 0, comm, NO_STATUS));
    print_class(MPI_Sendrecv(out, 2, MPI_DOUBLE, 1 - rank, 0, in, 1, MPI_DOUBLE, 1 - rank, 0, comm, NO_STATUS));
    if (!rank) puts("");
}

static void bottom(void) {
    MPI_Datatype type;
    MPI_Aint address;
    MPI_Get_address(in, &address);
    MPI_Type_create_hindexed(1, (int[]){2000}, &address, MPI_DOUBLE, &type), MPI_Type_commit(&type);
    in[0] = rank + 1;
    MPI_Sendrecv_replace(MPI_BOTTOM, 1, type, 1 - rank, 0, 1 - rank, 0, WORLD, NO_STATUS);
    if (!rank) printf("%g\n", in[0]);
}

static int send_at_finalize(MPI_Comm self, int key, void *value, void *extra) {
    return MPI_Send(out, 1, MPI_DOUBLE, 0, 0, WORLD);
}

static void callback(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, send_at_finalize, &key, NULL);
    if (rank) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    else MPI_Recv(in, 1, MPI_DOUBLE, 1, 0, WORLD, NO_STATUS), puts("passed");
}

static void window(void) {
    MPI_Win win;
    MPI_Win_create(in, 8, 8, MPI_INFO_NULL, WORLD, &win);
    out[0] = 5;
    if (rank == 1) {
        usleep(100000);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win), MPI_Put(out, 1, MPI_DOUBLE, 0, 0, 1, MPI_DOUBLE, win),
            MPI_Win_unlock(0, win);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&win);
    if (!rank) printf("%g\n", in[0]);
}

/* until FILE finish|crash|abort|exit|hang: ranks take turns at being late until the file is there. */
static void until(void) {
    for (int step = 0, there = 0; !there; step++) {
        if (step % size == rank) usleep(10000);
        int seen = !access(words[2], F_OK);
        MPI_Allreduce(&seen, &there, 1, MPI_INT, MPI_MAX, WORLD);
    }
    if (rank == 1 && is(3, "crash")) raise(SIGKILL);
    if (rank == 1 && is(3, "abort")) MPI_Abort(WORLD, 7);
    if (rank == 1 && is(3, "exit")) exit(3);
    while (rank == 1 && is(3, "hang")) pause();
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    int provided;
    words = argv;
    MPI_Init_thread(&argc, &argv, is(1, "threads") || is(1, "hybrid") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
#define CASE(name) if (is(1, #name)) name();
    CASE(sums) CASE(pending) CASE(early) CASE(late) CASE(bulk) CASE(many) CASE(served) CASE(last)
    CASE(tests_for_ever) CASE(two_barriers)
    CASE(threads) CASE(errors) CASE(bottom) CASE(callback) CASE(window) CASE(until) CASE(hybrid) CASE(unbound)
    MPI_Finalize();
    return is(1, "status") ? 5 : 0;
}
