/* Collectives. The real one always runs, since another algorithm could round a sum differently. To sleep, a rank
 * first waits at a gate for the ranks without which the real one could not end. */
#include "library.h"

/* Between nodes a gate costs messages, so it opens only where collectives take this long on average. */
#define WORTH_A_VOTE (500 * US)
#define LONGEST_VOTE (100 * US)
enum { SKIPPED_VOTES = 31 };

typedef struct {
    const Comm *comm;
    const short *seats;
    int count, come;
    /* Whether others may be in the real collective meanwhile, and could need this rank there. */
    bool yields;
} Gate;

static uint64_t arrival(const Comm *comm) { return comm->key << 32 | (uint32_t)comm->collectives; }

static void announce(const Comm *comm) { own->arrivals[comm->key % BOARDS] = arrival(comm); }

/* Communicators share boards. One that shows another's arrival says nothing, and nobody waits on it. */
static bool is_behind(int seat, const Comm *comm) {
    uint64_t theirs = node->seats[seat].arrivals[comm->key % BOARDS], mine = arrival(comm);
    return theirs >> 32 == mine >> 32 && (int32_t)((uint32_t)mine - (uint32_t)theirs) > 0;
}

static bool all_have_come(Gate *gate) {
    while (gate->come < gate->count && !is_behind(gate->seats[gate->come], gate->comm)) gate->come++;
    return gate->come == gate->count;
}

static bool is_anyone_inside(const Comm *comm) {
    for (int nth = 0; nth < comm->neighbours; nth++)
        if (node->seats[comm->seats[nth]].inside && !is_behind(comm->seats[nth], comm)) return true;
    return false;
}

static bool is_open(Gate *gate) { return all_have_come(gate) || (gate->yields && is_anyone_inside(gate->comm)); }

/* Without progress, a peer that first has to finish a large send to this rank would never come. */
static int poll_gate(Wait *wait, int *done) {
    *done = is_open(wait->subject);
    return *done ? MPI_SUCCESS : make_progress();
}

/* Each rank that passes wakes the others from its own place on, which spreads the work of waking. */
static void ring_neighbours(const Comm *comm) {
    int count = comm->neighbours;
    for (int nth = 0; nth < count; nth++) {
        int seat = comm->seats[(comm->rank + nth) % count];
        if (node->seats[seat].asleep && &node->seats[seat] != own) ring(seat);
    }
}

static void count_held(int change) {
    own->held += change;
    node->held += change;
}

/* False if the rank may not wait there. */
static bool pass_gate(Visit *visit, Gate gate) {
    if (is_open(&gate)) return true;
    /* A long wait may outlast a closed block, so only a site of short ones goes straight on. */
    if (!may_rest(visit->start) && (!may_ever_rest() || has_short_waits(visit->site))) return false;
    Wait wait = {.visit = visit, .poll = poll_gate, .subject = &gate, .at_gate = true};
    wait.patience = patience_at(visit->site);
    if (gate.yields) count_held(1);
    await(&wait);
    if (gate.yields) count_held(-1);
    return true;
}

static void meet_neighbours(Visit *visit, const Comm *comm) {
    if (pass_gate(visit, (Gate){.comm = comm, .seats = comm->seats, .count = comm->neighbours})) ring_neighbours(comm);
}

static int poll_vote(Wait *wait, int *done) { return mpi.Test(wait->subject, done, MPI_STATUS_IGNORE); }

/* The gate between nodes is a small reduction, whose result also tells all ranks whether to hold the next.
 * Returns whether this one was held. */
static bool vote(Visit *visit, Comm *comm) {
    if (comm->votes_to_skip-- > 0) return false;
    int64_t usual = comm->unvoted ? comm->unvoted_time / comm->unvoted : WORTH_A_VOTE, longest = 0;
    MPI_Request request;
    if (mpi.Iallreduce(&usual, &longest, 1, mpi.int64, mpi.max, comm->handle, &request)) return false;
    Wait wait = {.visit = visit, .poll = poll_vote, .subject = &request, .at_gate = true, .unrung = true};
    wait.patience = patience_at(visit->site);
    await(&wait);
    comm->votes_to_skip = longest < WORTH_A_VOTE ? SKIPPED_VOTES : 0;
    if (comm->unvoted > 16) comm->unvoted /= 2, comm->unvoted_time /= 2;
    return true;
}

static bool gets_data_from(const Visit *visit, int rank) {
    if (!visit->call->counts) return as_count(visit, ARGUMENT(visit, count)) > 0;
    Word counts = ARGUMENT(visit, counts);
    return counts && (visit->big ? ((int64_t *)counts)[rank] : ((int *)counts)[rank]) > 0;
}

/* Only a gate has to be sure. */
static bool has_size(const Visit *visit) { return run.strategy == WATCH || size_of(ARGUMENT(visit, type)) > 0; }

static bool moves_data(const Visit *visit, const Comm *comm) {
    if (!visit->call->type) return true;
    for (int rank = 0; rank < (visit->call->counts ? comm->size : 1); rank++)
        if (!gets_data_from(visit, rank)) return false;
    return has_size(visit);
}

/* Returns whether it took a vote. */
static bool hold_back(Visit *visit, Comm *comm, bool all_meet) {
    if (all_meet) {
        meet_neighbours(visit, comm);
        return run.all_loaded && comm->neighbours < comm->size && vote(visit, comm);
    }
    if (visit->call->kind != FROM_ROOT) return false;
    int root = (int)ARGUMENT(visit, peer);
    short seat = (short)seat_of_peer(comm, root);
    if (root == comm->rank) ring_neighbours(comm);
    else if (seat >= 0 && moves_data(visit, comm)) pass_gate(visit, (Gate){.comm = comm, .seats = &seat, .count = 1});
    return false;
}

/* In a collective that some may leave early, a rank waits at the gate for those whose data it needs. It goes in as
 * soon as another rank is inside, so it holds nobody up. That can be seen only of ranks on its own node. */
static void wait_for_sources(Visit *visit, const Comm *comm) {
    Kind kind = visit->call->kind;
    if (kind == TO_ROOT && (int)ARGUMENT(visit, peer) != comm->rank) return;
    short seats[SEATS];
    int count = 0;
    for (int rank = 0; rank < (kind == FROM_BELOW ? comm->rank : comm->size); rank++)
        if (rank != comm->rank && gets_data_from(visit, rank)) seats[count++] = comm->seat_of[rank];
    if (!count || !has_size(visit)) return;
    visit->is_sleepable = count == comm->size - 1;
    if (run.strategy != WATCH) pass_gate(visit, (Gate){.comm = comm, .seats = seats, .count = count, .yields = true});
}

static void go_inside(const Comm *comm) {
    own->inside++;
    for (int nth = 0; node->held && nth < comm->neighbours; nth++)
        if (node->seats[comm->seats[nth]].held) ring(comm->seats[nth]);
}

static void adopt(MPI_Comm handle, const Comm *parent) {
    Comm *child = find_comm(handle);
    if (!child) return;
    name_comm(child, parent);
    if (child->certain && run.strategy != WATCH) announce(child);
}

int collective(Visit *visit) {
    const Call *call = visit->call;
    /* Others may need this rank's help at any time, and they do not ring. */
    if (call->kind == WINDOW) header.one_sided = run.one_sided = true;
    Comm *comm = find_comm((MPI_Comm)ARGUMENT(visit, comm));
    ring_watchers();
    if (!comm || comm->inter) return apply(visit->real, visit->words);
    if (!comm->key) name_comm(comm, NULL);
    comm->collectives++;
    header.last_meeting = (int64_t)mix(comm->key, comm->collectives);
    bool all_meet = call->kind == ALL_MEET && moves_data(visit, comm);
    bool is_gated = run.strategy != WATCH && comm->certain;
    bool has_sources = call->kind > FROM_ROOT && call->kind < COLLECTIVE;
    has_sources &= comm->certain && comm->neighbours == comm->size;
    if (is_gated) announce(comm);
    int64_t voted_at = is_gated && hold_back(visit, comm, all_meet) ? now() : 0;
    if (has_sources) wait_for_sources(visit, comm);
    if (is_gated) learn(visit->site, visit->waited);
    if (is_gated && has_sources) go_inside(comm);
    /* The real one may start threads, which must not inherit a binding. */
    if (visit->slept) roam();
    int error = apply(visit->real, visit->words);
    if (is_gated && has_sources) own->inside--;
    visit->end = now();
    /* A vote takes no longer than the collective that follows it. */
    if (voted_at) header.gating += MIN(visit->end - voted_at, LONGEST_VOTE);
    if (all_meet) comm->unvoted++, comm->unvoted_time += visit->end - visit->start;
    look_after(visit);
    note_meeting(visit, comm, all_meet);
    if (call->child && !error) adopt(*(MPI_Comm *)ARGUMENT(visit, child), comm);
    return error;
}

/* Others can then wait for this rank at their first collective. */
void announce_start(void) { announce(find_comm(mpi.world)); }

void meet_to_finish(Visit *visit) {
    Comm *world = find_comm(mpi.world);
    /* Between nodes, progress at a gate would often bring on the hang that shutdown.c has to end. */
    if (run.strategy == WATCH || !one_node()) return;
    world->collectives++;
    announce(world);
    meet_neighbours(visit, world);
}
