/* Point-to-point calls. A blocking one is carried out as its twin that does not block, and polled. */
#include "library.h"

enum { SMALL_BYTES = 4096, POLLED_CALLS = 64 };

typedef struct {
    MPI_Request request;
    MPI_Status *status;
    int done, error;
} Part;

static int peer_seat(const Visit *visit) {
    return seat_of_peer(find_comm((MPI_Comm)ARGUMENT(visit, comm)), (int)ARGUMENT(visit, peer));
}

static int poll_parts(Wait *wait, int *done) {
    Part *parts = wait->subject;
    *done = 1;
    for (Part *part = parts; part < parts + wait->requests; part++) {
        if (!part->done) part->error = mpi.Test(&part->request, &part->done, part->status);
        part->done |= part->error;
        *done &= !!part->done;
    }
    return !*done ? MPI_SUCCESS : parts[0].error ? parts[0].error : parts[wait->requests - 1].error;
}

/* `message` is a buffer, a count, a type, a peer and a tag. */
static int begin_part(Wait *wait, int id, const Word *message, int seat, Word status) {
    Part *part = (Part *)wait->subject + wait->requests++;
    *part = (Part){.status = (MPI_Status *)status};
    add_partner(wait, seat);
    ShortFunction twin = real_call(id, wait->visit->big);
    Word comm = ARGUMENT(wait->visit, comm);
    return twin(message[0], message[1], message[2], message[3], message[4], comm, (Word)&part->request);
}

/* MPICH reports a message that is too long for a twin to the error handler of MPI_COMM_WORLD. */
static bool errors_would_stray(MPI_Comm comm) {
    bool differ = false;
#ifndef OPEN_MPI
    MPI_Errhandler theirs, worlds;
    if (comm == mpi.world || mpi.Comm_get_errhandler(comm, &theirs)) return false;
    mpi.Comm_get_errhandler(mpi.world, &worlds);
    differ = theirs != worlds;
    mpi.Errhandler_free(&theirs), mpi.Errhandler_free(&worlds);
#endif
    return comm && differ;
}

static int poll_probe(Wait *wait, int *done) {
    const Word *in = wait->subject;
    return mpi.Iprobe((int)in[3], (int)in[4], (MPI_Comm)ARGUMENT(wait->visit, comm), done, MPI_STATUS_IGNORE);
}

static int receive_without_twin(const Wait *sending, const Word *in, int from, Word status) {
    Visit *visit = sending->visit;
    Wait wait = *sending;
    wait.poll = poll_probe, wait.subject = (void *)in;
    add_partner(&wait, from);
    int error = from != NOBODY && (int)in[1] >= 0 ? await(&wait) : MPI_SUCCESS;
    visit->end = 0;
    if (error) return error;
    return real_call(ID_Recv, visit->big)(in[0], in[1], in[2], in[3], in[4], ARGUMENT(visit, comm), status);
}

/* There may be nothing to send. MPIs differ in the status that a twin gives for a receive from MPI_PROC_NULL. */
static int send_and_receive(Wait *wait, const Word *out, const Word *in, Word status) {
    Comm *comm = find_comm((MPI_Comm)ARGUMENT(wait->visit, comm));
    int to = out ? seat_of_peer(comm, (int)out[3]) : NOBODY, from = seat_of_peer(comm, (int)in[3]);
    bool has_twin = from != NOBODY && !errors_would_stray(comm->handle);
    int error = has_twin ? begin_part(wait, ID_Irecv, in, from, status) : MPI_SUCCESS;
    if (error) return error;
    if (out && (error = begin_part(wait, ID_Isend, out, to, (Word)MPI_STATUS_IGNORE))) {
        MPI_Request *receive = &((Part *)wait->subject)->request;
        if (has_twin) mpi.Cancel(receive), mpi.Wait(receive, MPI_STATUS_IGNORE);
        return error;
    }
    ring(to), ring(from);
    if (!has_twin) error = receive_without_twin(wait, in, from, status);
    int later = wait->requests ? await(wait) : MPI_SUCCESS;
    return error ? error : later;
}

static int replace(Wait *wait) {
    Visit *visit = wait->visit;
    const Word *words = visit->words;
    MPI_Comm comm = (MPI_Comm)ARGUMENT(visit, comm);
    MPI_Datatype type = (MPI_Datatype)ARGUMENT(visit, type);
    int64_t count = as_count(visit, ARGUMENT(visit, count)), each = size_of(ARGUMENT(visit, type));
    int room = 0, used = 0;
    /* MPICH refuses to pack from MPI_BOTTOM. */
    bool packs = words[0] && count > 0 && each > 0 && count < INT_MAX / 2 / each &&
                 !mpi.Pack_size((int)count, type, comm, &room);
    void *copy = packs ? malloc((size_t)room) : NULL;
    if (!copy) return apply(visit->real, words);
    int error = mpi.Pack((void *)words[0], (int)count, type, copy, room, &used, comm);
    Word out[] = {(Word)copy, (Word)used, (Word)mpi.packed, words[3], words[4]};
    Word in[] = {words[0], words[1], words[2], words[5], words[6]};
    if (!error) error = send_and_receive(wait, out, in, words[8]);
    free(copy);
    return error;
}

static int send_alone(Wait *wait) {
    Visit *visit = wait->visit;
    int seat = peer_seat(visit);
    if (seat == NOBODY) return apply(visit->real, visit->words);
    int error = begin_part(wait, visit->call->twin, visit->words, seat, (Word)MPI_STATUS_IGNORE);
    ring(seat);
    return error ? error : await(wait);
}

static bool is_small(const Visit *visit, const Word *message) {
    uint64_t count = (uint64_t)as_count(visit, message[1]);
    return count <= SMALL_BYTES && count * (unsigned)size_of(message[2]) <= SMALL_BYTES;
}

/* Polling would add half to a quick, small message. If it is slow after all, it has no data to account for that. */
static int transfer_unpolled(Visit *visit) {
    int error = apply(visit->real, visit->words);
    visit->end = now();
    if (visit->end - visit->start > slow_poll) {
        visit->waited = visit->end - visit->start - slow_poll / 2;
        POKE(visit->site->calls_to_poll, POLLED_CALLS);
    }
    return error;
}

int transfer(Visit *visit) {
    const Word *words = visit->words;
    Kind kind = visit->call->kind;
    int to_poll = PEEK(visit->site->calls_to_poll);
    if (run.strategy == WATCH && !to_poll && is_small(visit, words) && (kind != EXCHANGE || is_small(visit, words + 5)))
        return transfer_unpolled(visit);
    if (!find_comm((MPI_Comm)ARGUMENT(visit, comm))) return apply(visit->real, words);
    Part parts[2];
    Wait wait = {.visit = visit, .poll = poll_parts, .subject = parts, .patience = patience_at(visit->site)};
    int error = kind == SEND       ? send_alone(&wait)
                : kind == RECEIVE  ? send_and_receive(&wait, NULL, words, words[6])
                : kind == EXCHANGE ? send_and_receive(&wait, words, words + 5, words[11])
                                   : replace(&wait);
    if (to_poll) POKE(visit->site->calls_to_poll, visit->end - visit->start > slow_poll ? POLLED_CALLS : to_poll - 1);
    learn(visit->site, visit->waited);
    return error;
}

static int request_count(const Visit *visit) {
    if (!visit->call->request || !ARGUMENT(visit, request)) return 0;
    return visit->call->count ? (int)ARGUMENT(visit, count) : 1;
}

int post(Visit *visit) {
    const Call *call = visit->call;
    int error = apply(visit->real, visit->words);
    if (error) return error;
    MPI_Request *requests = call->request ? (MPI_Request *)ARGUMENT(visit, request) : NULL;
    if (call->kind == RESTART) {
        for (int nth = 0; run.strategy == ADAPTIVE && nth < request_count(visit); nth++)
            ring(seat_of_request(requests[nth]));
        return error;
    }
    int seat = call->peer ? peer_seat(visit) : NOWHERE;
    if (requests) note_request(*requests, seat);
    if (seat >= 0) ring(seat);
    else ring_watchers();
    return error;
}

typedef struct {
    ShortFunction twin;
    Word words[7];
    int *flag;
} Test;

static int poll_twin(Wait *wait, int *done) {
    Test *test = wait->subject;
    const Word *a = test->words;
    int error = test->twin(a[0], a[1], a[2], a[3], a[4], a[5], a[6]);
    *done = !error && *test->flag;
    return error;
}

void add_partners_of_requests(Wait *wait) {
    const Visit *visit = wait->visit;
    wait->requests = MAX(0, request_count(visit));
    for (int nth = 0; nth < wait->requests; nth++)
        add_partner(wait, seat_of_request(((MPI_Request *)ARGUMENT(visit, request))[nth]));
    if (visit->call->peer) add_partner(wait, peer_seat(visit));
}

int complete(Visit *visit) {
    const Call *call = visit->call;
    int flag = 0, at = calls[call->twin].flag - 1;
    Test test = {.twin = real_call(call->twin, false), .flag = call->flag ? (int *)ARGUMENT(visit, flag) : &flag};
    for (int nth = 0; nth < 6; nth++) test.words[nth + (!call->flag && nth >= at)] = visit->words[nth];
    test.words[at] = (Word)test.flag;
    Wait wait = {.visit = visit, .poll = poll_twin, .subject = &test, .patience = patience_at(visit->site)};
    add_partners_of_requests(&wait);
    int error = await(&wait);
    learn(visit->site, visit->waited);
    return error;
}
