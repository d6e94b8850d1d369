/* MPICH over UCX can hang in MPI_Finalize, with or without Fallow. Each rank asks its peers to confirm that they have
 * all its data, and then waits for them at the launcher, where it answers nobody. Over TCP, a rank that asks late
 * never gets its answer. Once all ranks are in MPI_Finalize no data is owed, so it can do without one. */
#include "library.h"

#ifdef OPEN_MPI
void announce_shutdown(void) {}
#else
#define LOOK_EVERY (100 * MS)
#define PATIENCE (500 * MS)

static THREAD_LOCAL int64_t next_look;

static bool is_shutting_down(int rank) {
    char name[32], value[8] = "";
    snprintf(name, sizeof name, "%d.ending", rank);
    if (rank == run.rank) strcpy(value, "yes");
    return first_to_say(name, value, sizeof value);
}

void announce_shutdown(void) {
    if (next_function("ucp_request_is_completed") && is_shutting_down(run.rank)) next_look = now() + LOOK_EVERY;
}

static bool has_waited_enough(void) {
    static int seen;
    if (!next_look || now() < next_look) return false;
    if (seen == run.size) return true;
    while (seen < run.size && is_shutting_down(seen)) seen++;
    next_look = now() + (seen == run.size ? PATIENCE : LOOK_EVERY);
    return false;
}

/* MPICH calls this only for those confirmations. */
__attribute__((visibility("default"))) int ucp_request_is_completed(void *request) {
    static _Atomic Function known;
    if (!PEEK(known)) POKE(known, next_function("ucp_request_is_completed"));
    return apply(PEEK(known), (Word[WORDS]){(Word)request}) || has_waited_enough();
}
#endif
