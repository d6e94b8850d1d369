/* A thread may wait in MPI while another of its rank computes. The core is then not idle, and no guest may have it. */
#include "library.h"

/* A look takes four system calls, so it is made rarely, and only where calls are long. */
#define LONG_CALL (100 * US)
#define LOOK_EVERY (5 * MS)
/* The kernel counts the time of a thread on another core in ticks, so one look says little. */
#define MEMORY (200 * MS)
enum { FIRST_CALLS = 4 };

/* A thread that spins in a call of its own is waiting too. */
static int64_t others_cpu(int64_t own_cpu) { return read_clock(CLOCK_PROCESS_CPUTIME_ID) - own_cpu - overlap(); }

static void look_from(Visit *visit, int64_t time) {
    visit->looked_at = time;
    visit->own_cpu = read_clock(CLOCK_THREAD_CPUTIME_ID);
    visit->others_cpu = others_cpu(visit->own_cpu);
}

void look_before(Visit *visit) {
    const SiteRecord *record = &visit->site->record;
    if (record->nature == IN_TRANSFER || record->nature == IN_POLL || visit->start < PEEK(visit->site->look_at)) return;
    if (record->calls < FIRST_CALLS || record->time >= record->calls * LONG_CALL) look_from(visit, visit->start);
}

void end_look(const Visit *visit) {
    Site *site = visit->site;
    int64_t took = visit->end - visit->looked_at, own_cpu = read_clock(CLOCK_THREAD_CPUTIME_ID);
    double kept = PEEK(site->looked) > MEMORY ? (double)MEMORY / (double)PEEK(site->looked) : 1;
    int64_t looked = (int64_t)(kept * (double)PEEK(site->looked)) + took;
    int64_t mine = (int64_t)(kept * (double)PEEK(site->own_cpu)) + own_cpu - visit->own_cpu;
    int64_t theirs = (int64_t)(kept * (double)PEEK(site->others_cpu)) + others_cpu(own_cpu) - visit->others_cpu;
    POKE(site->looked, looked), POKE(site->own_cpu, mine), POKE(site->others_cpu, theirs);
    /* On a crowded core the others get only a share, but no less than a thread that spins. */
    POKE(site->is_busy, looked > 10 * MS && (5 * theirs > looked || (2 * theirs > mine && 20 * theirs > looked)));
    POKE(site->look_at, visit->end + (took < LOOK_EVERY ? LOOK_EVERY : 0));
}

void look_meanwhile(Visit *visit) {
    if (visit->own_cpu) end_look(visit);
    look_from(visit, visit->end);
}
