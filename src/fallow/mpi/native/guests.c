/* A rank's side of its guests. ../keeper.py is the other side.
 *
 * The kernel gives even idle work a whole tick of a busy core about once a second. In a program of many ranks, all
 * would wait for each such stall. So guests are stopped, except in a call that sleeps. */
#include "library.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* The keeper of each core lists its guests' process groups. The list expires, as a dead keeper's numbers may come
 * round again. */
enum { GROUPS = 16 };
typedef struct {
    _Atomic int64_t core, good_until, groups[GROUPS];
} Slot;
typedef struct {
    _Atomic int64_t is_open, slept, is_large, cores;
    Slot slots[CORES];
} GuestControl;

static GuestControl *control;
static int keeper = -1;

static int make_control(void) {
    int file = (int)syscall(SYS_memfd_create, "fallow", MFD_CLOEXEC);
    if (ftruncate(file, sizeof *control)) return file;
    void *memory = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    control = memory == MAP_FAILED ? NULL : memory;
    return file;
}

/* Guests must descend from their rank: the kernel ranks idle work below other work only within one session and
 * control group. The keeper gets its own process group, to outlive the launcher's kill and clear up. */
void start_keeper(const char *runs) {
    char script[PATH_MAX];
    int ends[2];
    if (snprintf(script, sizeof script, "%s/keeper", runs) >= PATH_MAX || access(script, R_OK)) return;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return;
    int control_file = make_control();
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, control_file, STDOUT_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t shell;
    if (control && !posix_spawn(&shell, "/bin/sh", &files, &attributes, (char *[]){"sh", script, NULL}, environ))
        waitpid(shell, NULL, 0);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    close(ends[1]), close(control_file);
    keeper = ends[0];
}

void brief_keeper(void) {
    char line[PATH_MAX + 64];
    int length =
        snprintf(line, sizeof line, "%d %d %d %d %s\n", getpid(), run.rank, run.size, node->joined, run.folder);
    if (keeper >= 0) send(keeper, line, (size_t)length, MSG_NOSIGNAL);
}

void dismiss_keeper(void) {
    if (keeper >= 0) shutdown(keeper, SHUT_WR);
}

/* Slurm kills what a task leaves behind, so the keeper gets a moment to write its account. */
void wait_for_keeper(void) {
    if (keeper >= 0) poll(&(struct pollfd){.fd = keeper, .events = POLLIN}, 1, 200);
}

void offer_core(int64_t nth, int core) {
    if (!control) return;
    control->slots[nth].core = core;
    if (nth == control->cores) control->cores++;
}

/* The keeper gives tasks only to a rank that has such sleep to offer. Returns whether a guest was there to use it. */
bool offer_to_guests(int64_t slept) {
    if (!control) return false;
    POKE(control->slept, PEEK(control->slept) + slept);
    bool is_used = false;
    for (int64_t nth = 0; !is_used && nth < control->cores; nth++) is_used = PEEK(control->slots[nth].groups[0]);
    return is_used;
}

void let_guests_run(bool open) {
    if (!control || PEEK(control->is_open) == open) return;
    control->is_open = open;
    if (PEEK(control->is_large) && !PEEK(node->has_large_guest)) node->has_large_guest = 1;
    int64_t time = read_clock(CLOCK_MONOTONIC_COARSE);
    for (const Slot *slot = control->slots; slot < control->slots + control->cores; slot++) {
        if (time > slot->good_until) continue;
        for (int nth = 0, group; nth < GROUPS && (group = (int)slot->groups[nth]) > 1; nth++)
            kill(-group, open ? SIGCONT : SIGSTOP);
    }
}
