/* Which cores are this rank's to offer: one for each of its threads that computes, and none that another rank has.
 *
 * The first is its home. A rank that is not bound stays there while it sleeps, or the kernel would often wake it on
 * the core of the rank that rang. It is free again before any of the program's code runs. */
#include "library.h"

#include <dirent.h>
#include <sched.h>
#include <sys/syscall.h>

/* A thread computes if it has had this many clock ticks, and a tenth of what the busiest has. */
enum { FEWEST_TICKS = 5 };

static _Atomic int home;
static pid_t first_thread;
static THREAD_LOCAL bool is_first_thread, is_settled, is_pinned;
static cpu_set_t allowed;

static short own_mark(void) { return (short)(own - node->seats + 1); }

static bool claim(int core) {
    return core >= 0 && core < CORES && atomic_compare_exchange_strong(&node->owners[core], &(short){0}, own_mark());
}

/* Claims the core that a thread is on, or else another that it may use. Returns -1 if all are taken. */
static int claim_for(pid_t thread, int current) {
    cpu_set_t cores;
    if (claim(current)) return current;
    if (sched_getaffinity(thread, sizeof cores, &cores)) return -1;
    for (int core = 0; core < CORES; core++)
        if (CPU_ISSET((size_t)core, &cores) && claim(core)) return core;
    return -1;
}

void claim_home(void) {
    int core = claim_for(0, sched_getcpu());
    first_thread = (pid_t)syscall(SYS_gettid), is_first_thread = true;
    offer_core(0, home = core < 0 ? sched_getcpu() : core);
    header.cores = 1;
}

typedef struct {
    pid_t id;
    long ticks;
    int core;
} Thread;

static bool read_thread(const char *name, Thread *thread) {
    char text[1024];
    snprintf(text, sizeof text, "/proc/self/task/%s/stat", name);
    FILE *file = fopen(text, "re");
    if (!file) return false;
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    *thread = (Thread){.id = atoi(name)};
    int field = 3;
    for (char *at = strrchr(text, ')'); at && (at = strchr(at + 1, ' ')); field++) {
        if (field == 14 || field == 15) thread->ticks += atol(at);
        if (field == 39) thread->core = atoi(at);
    }
    return field > 39;
}

/* Threads start at any time, so this is called again and again. A core is never given back. */
void claim_threads_cores(void) {
    static Thread threads[CORES];
    int count = 0, computing = 1;
    long most = 0;
    DIR *folder = opendir("/proc/self/task");
    for (struct dirent *entry; folder && count < CORES && (entry = readdir(folder));) {
        if (*entry->d_name == '.' || !read_thread(entry->d_name, &threads[count])) continue;
        most = MAX(most, threads[count].ticks);
        count++;
    }
    if (folder) closedir(folder);
    for (const Thread *thread = threads; thread < threads + count; thread++) {
        if (thread->id == first_thread || thread->ticks < MAX(FEWEST_TICKS, most / 10)) continue;
        int core = ++computing > header.cores ? claim_for(thread->id, thread->core) : -1;
        if (core >= 0) offer_core(header.cores++, core);
    }
}

/* The home follows the rank to a free core, and to any core if the program has bound itself elsewhere. */
static void move_home(int core) {
    if (core == home || (CPU_ISSET((size_t)home, &allowed) && node->owners[home] == own_mark() && !claim(core))) return;
    atomic_compare_exchange_strong(&node->owners[home], &(short){own_mark()}, 0);
    if (CPU_COUNT(&allowed) == 1) node->owners[core] = own_mark();
    else claim(core);
    offer_core(0, home = core);
}

void stay_home(void) {
    if (!is_first_thread || is_settled) return;
    is_settled = true;
    int core = sched_getcpu();
    if (core < 0 || core >= CORES || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    move_home(core);
    if (CPU_COUNT(&allowed) == 1 || node->owners[home] != own_mark()) return;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET((size_t)home, &only);
    is_pinned = !sched_setaffinity(0, sizeof only, &only);
}

void roam(void) {
    if (is_pinned) sched_setaffinity(0, sizeof allowed, &allowed);
    is_pinned = is_settled = false;
}

/* The kernel takes a guest's core for idle, and moves a computing rank there. That one must go before it rings. */
void leave_sleepers_core(void) {
    int core = sched_getcpu();
    if (core == home || core < 0 || core >= CORES || !is_first_thread || header.cores > 1) return;
    int owner = PEEK(node->owners[core]) - 1;
    if (owner >= 0 && PEEK(node->seats[owner].asleep)) stay_home(), roam();
}
