/* Starting and ending. Whatever fails here leaves the library idle and the program as it was. */
#include "library.h"

#include <sys/prctl.h>

struct Run run;
static pid_t rank_pid;
static Visit *finishing;

static FILE *open_in(const char *folder, const char *name, const char *mode) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, mode) : NULL;
}

static bool read_policy(const char *runs) {
    FILE *file = open_in(runs, "policy", "re");
    if (!file) return false;
    long strategy = WATCH;
    bool whole = fscanf(file, "%ld %ld %ld %ld", &strategy, &run.budget_ppm, &run.spin, &run.nap) == 4;
    run.strategy = (Strategy)strategy;
    fclose(file);
    return whole;
}

static void report_wrong_mpi(const char *runs, const char *version) {
    FILE *file = open_in(runs, "wrong-mpi", "wxe");
    if (!file) return;
    fputs(version, file);
    fclose(file);
}

/* MPI_Finalize first deletes the attributes of MPI_COMM_SELF, the oldest last. The program's may still communicate. */
static int last_deleted(MPI_Comm self, int key, void *value, void *extra) {
    (void)self, (void)key, (void)value, (void)extra;
    if (finishing) meet_to_finish(finishing), announce_shutdown();
    dismiss_keeper();
    return MPI_SUCCESS;
}

static bool begin(const char *runs) {
    int threads, key;
    mpi.Query_thread(&threads);
    mpi.Comm_rank(mpi.world, &run.rank);
    mpi.Comm_size(mpi.world, &run.size);
    run.threaded = threads == MPI_THREAD_MULTIPLE;
    rank_pid = getpid();
    if (!claim_rank(runs)) return false;
    find_python(runs);
    join_node();
    claim_home();
    start_comms();
    mpi.Comm_create_keyval(do_not_copy, last_deleted, &key, NULL);
    mpi.Comm_set_attr(mpi.self, key, NULL);
    announce_start();
    time_idle_poll();
    open_ledger();
    if (run.strategy != WATCH) {
        run.all_loaded = all_ranks_loaded();
        /* By default the kernel lets each timed sleep run 50 µs over. */
        prctl(PR_SET_TIMERSLACK, 1000);
        brief_keeper();
    }
    header.start = now();
    return true;
}

int start_run(Visit *visit) {
    const char *runs = getenv("FALLOW_MPI_RUN");
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    if (!runs || rank_pid || !read_policy(runs)) return apply(visit->real, visit->words);
    if (!bind_mpi(version)) {
        report_wrong_mpi(runs, version);
        return apply(visit->real, visit->words);
    }
    snprintf(header.library, sizeof header.library, "%.127s", version);
    time_ticks();
    start_keeper(runs);
    int error = apply(visit->real, visit->words);
    run.active = !error && begin(runs);
    if (!run.active) dismiss_keeper();
    return error;
}

int finish_run(Visit *visit) {
    /* A copy, since MPI frees the original. */
    Comm world = *find_comm(mpi.world);
    world.collectives++;
    finishing = visit;
    note_time_without_core();
    finish_trials();
    ring_watchers();
    int error = apply(visit->real, visit->words);
    run.active = false;
    visit->end = now();
    look_after(visit);
    note_meeting(visit, &world, true);
    leave(visit);
    write_ledger(FINISHED);
    wait_for_keeper();
    return error;
}

__attribute__((destructor)) static void exit_without_finalize(void) {
    if (PEEK(run.active) && getpid() == rank_pid) write_ledger(EXITED);
}
