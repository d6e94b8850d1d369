/* Collectives. The real one always runs, since another algorithm could round a sum differently. To sleep, a rank
 * first waits at a gate for the ranks without which the real one could not end. */
#include "library.h"

/* Between nodes a gate costs messages, so it opens only where collectives take this long on average. */
#define WORTH_A_VOTE (500 * US)
enum { SKIPPED_VOTES = 31 };

typedef struct {
    const Comm *comm;
    const short *seats;
    int count, come;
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

/* Without progress, a peer that first has to finish a large send to this rank would never come. */
static int poll_gate(Wait *wait, int *done) {
    *done = all_have_come(wait->subject);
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

static void pass_gate(Visit *visit, const Comm *comm, const short *seats, int count, bool wakes) {
    Gate gate = {comm, seats, count, 0};
    if (!all_have_come(&gate)) {
        if (!may_rest(visit->start)) return;
        Wait wait = {.visit = visit, .poll = poll_gate, .subject = &gate, .at_gate = true};
        wait.patience = patience_at(visit->site);
        await(&wait);
    }
    if (wakes) ring_neighbours(comm);
}

static int poll_vote(Wait *wait, int *done) { return mpi.Test(wait->subject, done, MPI_STATUS_IGNORE); }

/* The gate between nodes is a small reduction, whose result also tells all ranks whether to hold the next. */
static void vote(Visit *visit, Comm *comm) {
    if (comm->votes_to_skip-- > 0) return;
    int64_t usual = comm->unvoted ? comm->unvoted_time / comm->unvoted : WORTH_A_VOTE, longest = 0;
    MPI_Request request;
    if (mpi.Iallreduce(&usual, &longest, 1, mpi.int64, mpi.max, comm->handle, &request)) return;
    Wait wait = {.visit = visit, .poll = poll_vote, .subject = &request, .at_gate = true, .unrung = true};
    wait.patience = patience_at(visit->site);
    await(&wait);
    comm->votes_to_skip = longest < WORTH_A_VOTE ? SKIPPED_VOTES : 0;
    if (comm->unvoted > 16) comm->unvoted /= 2, comm->unvoted_time /= 2;
}

static bool moves_data(const Visit *visit, const Comm *comm) {
    const Call *call = visit->call;
    if (!call->type) return true;
    if (call->count && as_count(visit, ARGUMENT(visit, count)) <= 0) return false;
    for (int rank = 0; call->counts && rank < comm->size; rank++) {
        Word counts = ARGUMENT(visit, counts);
        if (!counts || (visit->big ? ((int64_t *)counts)[rank] : ((int *)counts)[rank]) <= 0) return false;
    }
    /* Only a gate has to be sure. */
    return run.strategy == WATCH || size_of(ARGUMENT(visit, type)) > 0;
}

static void hold_back(Visit *visit, Comm *comm, bool all_meet) {
    announce(comm);
    if (all_meet) {
        pass_gate(visit, comm, comm->seats, comm->neighbours, true);
        if (run.all_loaded && comm->neighbours < comm->size) vote(visit, comm);
    } else if (visit->call->kind == FROM_ROOT) {
        int root = (int)ARGUMENT(visit, peer);
        short seat = (short)seat_of_peer(comm, root);
        if (root == comm->rank) ring_neighbours(comm);
        else if (seat >= 0 && moves_data(visit, comm)) pass_gate(visit, comm, &seat, 1, false);
    }
    learn(visit->site, visit->waited);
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
    bool all_meet = call->kind == ALL_MEET && moves_data(visit, comm);
    if (run.strategy != WATCH && comm->certain) hold_back(visit, comm, all_meet);
    int error = apply(visit->real, visit->words);
    visit->end = now();
    if (all_meet) comm->unvoted++, comm->unvoted_time += visit->end - visit->start;
    note_meeting(visit, comm, all_meet);
    if (call->child && !error) adopt(*(MPI_Comm *)ARGUMENT(visit, child), comm);
    return error;
}

/* Others can then wait for this rank at their first collective. */
void announce_start(void) { announce(find_comm(mpi.world)); }

void meet_to_finish(Visit *visit) {
    Comm *world = find_comm(mpi.world);
    /* Over TCP, MPICH can hang if a rank makes progress after another has begun to shut down. */
    if (run.strategy == WATCH || !one_node()) return;
    world->collectives++;
    announce(world);
    pass_gate(visit, world, world->seats, world->neighbours, true);
}
