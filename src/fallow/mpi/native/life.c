/* Starting and ending. Whatever fails here leaves the library idle and the program as it was. */
#include "library.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

struct Run run;
static int keeper = -1;
static pid_t rank_pid;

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

/* Guests must descend from their rank: the kernel ranks idle work below other work only within one session and
 * control group. The keeper gets its own process group, to outlive the launcher's kill and clear up. */
static void start_keeper(const char *runs) {
    char script[PATH_MAX];
    int ends[2];
    if (snprintf(script, sizeof script, "%s/keeper", runs) >= PATH_MAX || access(script, R_OK)) return;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t shell;
    if (!posix_spawn(&shell, "/bin/sh", &files, &attributes, (char *[]){"sh", script, NULL}, environ))
        waitpid(shell, NULL, 0);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    close(ends[1]);
    keeper = ends[0];
}

static void brief_keeper(void) {
    char line[PATH_MAX + 64];
    int length = snprintf(line, sizeof line, "%d %d %d %d %s\n", rank_pid, run.rank, run.size, node->joined, run.folder);
    if (keeper >= 0) send(keeper, line, (size_t)length, MSG_NOSIGNAL);
}

static bool begin(const char *runs) {
    int threads;
    mpi.Query_thread(&threads);
    mpi.Comm_rank(mpi.world, &run.rank);
    mpi.Comm_size(mpi.world, &run.size);
    run.threaded = threads == MPI_THREAD_MULTIPLE;
    rank_pid = getpid();
    if (!claim_rank(runs)) return false;
    join_node();
    start_comms();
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
    if (!run.active && keeper >= 0) close(keeper);
    return error;
}

int finish_run(Visit *visit) {
    /* A copy, since MPI frees the original. */
    Comm world = *meet_to_finish(visit);
    if (keeper >= 0) shutdown(keeper, SHUT_WR);
    int error = apply(visit->real, visit->words);
    run.active = false;
    visit->end = now();
    note_meeting(visit, &world, true);
    leave(visit);
    write_ledger(FINISHED);
    /* Slurm kills what a task leaves behind, so the keeper gets a moment to write its account. */
    if (keeper >= 0) poll(&(struct pollfd){.fd = keeper, .events = POLLIN}, 1, 200);
    return error;
}

__attribute__((destructor)) static void exit_without_finalize(void) {
    if (PEEK(run.active) && getpid() == rank_pid) write_ledger(EXITED);
}
