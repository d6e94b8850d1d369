/* The program's own loops of MPI_Test or MPI_Iprobe: which count as waiting, and which may sleep. */
#include "library.h"

#include <sys/resource.h>

/* Polls with less than this between them are a loop that only waits. */
#define TIGHT_LOOP 500
/* Examining a loop takes a few microseconds. */
#define WORTH_EXAMINING (20 * US)
/* Fortran passes its arguments in memory, where another thread could change them. So the loop goes round after this. */
#define LONGEST_ROUND (100 * MS)

/* The naps between tests, and the CPU time that one may take, as in Python. */
#define SHORTEST_NAP (50 * US)
#define LONGEST_NAP (1100 * MS)
#define WAKING (150 * US)

enum { SKIPPED_GAPS = 15 };

/* How often this thread has slept, and how much it has moved to or from storage. */
typedef struct {
    int64_t sleeps, blocks;
} Habits;

static Habits habits(void) {
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage)) return (Habits){0};
    return (Habits){usage.ru_nvcsw, usage.ru_inblock + usage.ru_oublock};
}

static int test_again(Wait *wait, int *done) {
    int error = apply(wait->visit->real, wait->visit->words);
    *done = !error && *(int *)ARGUMENT(wait->visit, flag);
    return error;
}

/* A program may have work to do between its tests, so a test returns at once unless the loop is proved bare. */
static bool only_tests(const Visit *visit) {
    Site *site = visit->site;
    if (visit->end < PEEK(site->examine_at)) return false;
    if (is_bare_loop(visit)) return true;
    POKE(site->examine_pause, MIN(2 * PEEK(site->examine_pause) + MS, SECOND));
    POKE(site->examine_at, visit->end + PEEK(site->examine_pause));
    return false;
}

/* A bare loop does what MPI_Wait does, so the rest of it is carried out here. */
static int finish_loop(Visit *visit) {
    Wait wait = {.visit = visit, .poll = test_again, .patience = patience_at(visit->site)};
    add_partners_of_requests(&wait);
    if (visit->given != visit->words) wait.until = visit->end + LONGEST_ROUND;
    if (visit->start >= PEEK(visit->site->look_at)) look_meanwhile(visit);
    visit->is_sleepable = true;
    visit->waited = now() - visit->start;
    int error = await(&wait);
    learn(visit->site, visit->waited);
    return error;
}

/* A loop of tests counts as waiting if it is tight, or only naps between them. It goes on across a gap in which the
 * kernel took the core away, and across interrupts, for which it earns `slack`. */
int test_once(Visit *visit) {
    static THREAD_LOCAL int64_t failed_at, began, behind, slack, gaps_to_skip;
    static THREAD_LOCAL Habits before;
    int error = apply(visit->real, visit->words);
    ring_watchers();
    visit->end = now();
    bool failed = !error && !*(int *)ARGUMENT(visit, flag), may_nap = false;
    int64_t took = visit->end - visit->start, gap = failed_at ? visit->start - failed_at : INT64_MAX, off = 0;
    int64_t unexplained = gap < TIGHT_LOOP ? 0 : gap;
    bool was_slow = took > slow_poll || gap > 20 * US;
    /* A program that computes between its tests is looked at only now and then. */
    if (failed_at && !behind && gap > SHORTEST_NAP) may_nap = gaps_to_skip-- <= 0;
    if (may_nap || (failed_at && (behind ? was_slow : !unexplained && (was_slow || slack > 100)))) {
        Habits earlier = before;
        bool is_timed = behind;
        off = time_off_core(&behind, visit->end), before = habits();
        if (before.sleeps == earlier.sleeps) unexplained -= MIN(unexplained, off);
        else if (is_timed && before.blocks == earlier.blocks && gap < LONGEST_NAP && gap - off < gap / 10 + WAKING)
            unexplained = 0;
        if (is_timed && unexplained > slack) gaps_to_skip = SKIPPED_GAPS;
        visit->end = now();
    }
    if (unexplained <= slack) {
        note_polling(visit->site, failed_at, visit->start);
        visit->waited = visit->end - visit->start - (took <= slow_poll ? 0 : took - MIN(took, off));
        slack = MIN(slack - unexplained + (gap + visit->waited) / 25, 200 * US);
    } else {
        slack = 0, began = visit->end;
        if (!may_nap) behind = 0;
    }
    if (failed && gap < TIGHT_LOOP && visit->end - began > WORTH_EXAMINING && only_tests(visit))
        error = finish_loop(visit), failed = false;
    failed_at = failed ? visit->end : 0;
    return error;
}
