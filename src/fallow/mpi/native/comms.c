/* What the library knows of each communicator: a key that all its ranks share, and which of them are on this node. */
#include "library.h"

#include <pthread.h>

enum { REQUEST_BITS = 12, ORDINALS = 1021 };

static MPI_Group world_group;
static int keyval;
static _Atomic unsigned freed;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Part of a handle's hash, then a seat. A lost or stale entry can only make a sleep a timed one. */
static _Atomic uint64_t requests[1 << REQUEST_BITS];

static int forget_comm(MPI_Comm handle, int key, void *comm, void *extra) {
    (void)handle, (void)key, (void)extra;
    freed++;
    free(comm);
    return MPI_SUCCESS;
}

int do_not_copy(MPI_Comm handle, int key, void *extra, void *from, void *to, int *copied) {
    (void)handle, (void)key, (void)extra, (void)from, (void)to;
    *copied = 0;
    return MPI_SUCCESS;
}

static void seat_neighbours(Comm *comm) {
    MPI_Group group;
    int joined = node->joined;
    mpi.Comm_group(comm->handle, &group);
    for (int seat = 0; !comm->inter && seat < MIN(node->taken, SEATS); seat++) {
        int in_world = node->seats[seat].rank_plus_1 - 1, rank = MPI_UNDEFINED;
        if (in_world >= 0 && in_world < run.size) mpi.Group_translate_ranks(world_group, 1, &in_world, group, &rank);
        if (rank == MPI_UNDEFINED || comm->seat_of[rank] != NOWHERE) continue;
        comm->seats[comm->neighbours] = comm->seat_of[rank] = (short)seat;
        comm->neighbours++;
    }
    mpi.Group_free(&group);
    comm->joined = joined;
}

static Comm *describe(MPI_Comm handle) {
    int size, inter;
    mpi.Comm_size(handle, &size);
    mpi.Comm_test_inter(handle, &inter);
    Comm *comm = calloc(1, sizeof(Comm) + (size_t)(size + MIN(size, SEATS)) * sizeof(short));
    /* Going on without it would leave this rank out of step with the others. */
    if (!comm) abort();
    *comm = (Comm){.handle = handle, .inter = inter, .size = size, .seat_of = (short *)(comm + 1)};
    comm->seats = comm->seat_of + size;
    mpi.Comm_rank(handle, &comm->rank);
    for (int rank = 0; rank < size; rank++) comm->seat_of[rank] = NOWHERE;
    mpi.Comm_set_attr(handle, keyval, comm);
    return comm;
}

Comm *find_comm(MPI_Comm handle) {
    static THREAD_LOCAL Comm *last;
    static THREAD_LOCAL MPI_Comm last_handle;
    static THREAD_LOCAL unsigned freed_then;
    if (!handle || handle == mpi.no_comm) return NULL;
    if (last && freed_then == PEEK(freed) && last_handle == handle && PEEK(last->joined) == PEEK(node->joined))
        return last;
    int found = 0;
    freed_then = freed, last_handle = handle;
    pthread_mutex_lock(&lock);
    if (mpi.Comm_get_attr(handle, keyval, &last, &found)) last = NULL;
    else if (!found) last = describe(handle);
    if (last && last->joined != node->joined) seat_neighbours(last);
    pthread_mutex_unlock(&lock);
    return last;
}

/* A key from the parent's is certain to be the same on all ranks. Without a parent it goes by the order of first
 * use, which threads can upset: good enough to measure with, but not to wait on. */
void name_comm(Comm *comm, const Comm *parent) {
    static _Atomic uint64_t ordinals[ORDINALS];
    MPI_Group group;
    int ends[2] = {0, comm->size - 1}, in_world[2];
    mpi.Comm_group(comm->handle, &group);
    mpi.Group_translate_ranks(group, 2, ends, world_group, in_world);
    mpi.Group_free(&group);
    uint64_t members = mix(mix((uint64_t)comm->size, (uint64_t)in_world[0]), (uint64_t)in_world[1]);
    comm->key = mix(members, parent ? mix(parent->key, parent->collectives) : ordinals[members % ORDINALS]++) | 1;
    comm->certain = parent && parent->certain && !comm->inter;
}

void start_comms(void) {
    mpi.Comm_group(mpi.world, &world_group);
    mpi.Comm_create_keyval(do_not_copy, forget_comm, &keyval, NULL);
    name_comm(find_comm(mpi.world), &(Comm){.certain = true});
}

int seat_of_peer(const Comm *comm, int peer) {
    if (peer == MPI_PROC_NULL) return NOBODY;
    if (!comm || comm->inter) return NOWHERE;
    if (peer == MPI_ANY_SOURCE) return PEEK(comm->neighbours) == comm->size ? ANYWHERE : NOWHERE;
    return peer >= 0 && peer < comm->size ? comm->seat_of[peer] : NOWHERE;
}

static uint64_t request_hash(MPI_Request request) { return (uint64_t)(Word)request * 0x9e3779b97f4a7c15u; }

void note_request(MPI_Request request, int seat) {
    uint64_t hash = request_hash(request);
    POKE(requests[hash >> (64 - REQUEST_BITS)], hash << 16 | (uint16_t)seat);
}

int seat_of_request(MPI_Request request) {
    if (request == mpi.no_request) return NOBODY;
    uint64_t hash = request_hash(request), entry = PEEK(requests[hash >> (64 - REQUEST_BITS)]);
    return (entry ^ hash << 16) >> 16 ? NOWHERE : (int16_t)entry;
}
