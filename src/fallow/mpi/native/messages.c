/* Point-to-point calls. A blocking one is carried out as its twin that does not block, and polled. */
#include "library.h"

typedef struct {
    MPI_Request request;
    MPI_Status *status;
    int done, error;
} Part;

static int peer_seat(const Visit *visit, int peer_at) {
    return seat_of_peer(find_comm((MPI_Comm)ARGUMENT(visit, comm)), (int)visit->words[peer_at - 1]);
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
    Word words[WORDS] = {message[0], message[1], message[2], message[3], message[4],
                         ARGUMENT(wait->visit, comm), (Word)&part->request};
    add_partner(wait, seat);
    return apply(real_call(id, wait->visit->big), words);
}

static int send_and_receive(Wait *wait, const Word *out, const Word *in, Word status) {
    Comm *comm = find_comm((MPI_Comm)ARGUMENT(wait->visit, comm));
    int to = seat_of_peer(comm, (int)out[3]), from = seat_of_peer(comm, (int)in[3]);
    Part *receiving = wait->subject;
    int error = begin_part(wait, ID_Irecv, in, from, status);
    if (error) return error;
    if ((error = begin_part(wait, ID_Isend, out, to, (Word)MPI_STATUS_IGNORE))) {
        mpi.Cancel(&receiving->request);
        mpi.Wait(&receiving->request, MPI_STATUS_IGNORE);
        return error;
    }
    ring(to), ring(from);
    return await(wait);
}

static int replace(Wait *wait) {
    Visit *visit = wait->visit;
    const Word *words = visit->words;
    MPI_Comm comm = (MPI_Comm)ARGUMENT(visit, comm);
    MPI_Datatype type = (MPI_Datatype)ARGUMENT(visit, type);
    int64_t count = visit->big ? (int64_t)ARGUMENT(visit, count) : (int)ARGUMENT(visit, count);
    int each = 0, room = 0, used = 0;
    bool packs = count > 0 && count < INT_MAX && type && type != mpi.no_type && !mpi.Type_size(type, &each) &&
                 each > 0 && count * each < INT_MAX / 2 && !mpi.Pack_size((int)count, type, comm, &room);
    void *copy = packs ? malloc((size_t)room) : NULL;
    if (!copy) return apply(visit->real, words);
    int error = mpi.Pack((void *)words[0], (int)count, type, copy, room, &used, comm);
    Word out[] = {(Word)copy, (Word)used, (Word)mpi.packed, words[3], words[4]};
    Word in[] = {words[0], words[1], words[2], words[5], words[6]};
    if (!error) error = send_and_receive(wait, out, in, words[8]);
    free(copy);
    return error;
}

/* MPIs differ in the status that their twins give for a receive from MPI_PROC_NULL, so the real call gives it. */
static int send_only(Wait *wait, const Word *in, Word status) {
    Visit *visit = wait->visit;
    int seat = peer_seat(visit, visit->call->peer);
    int error = begin_part(wait, ID_Isend, visit->words, seat, (Word)MPI_STATUS_IGNORE);
    ring(seat);
    if (error || (error = await(wait))) return error;
    Word words[WORDS] = {in[0], in[1], in[2], in[3], in[4], ARGUMENT(visit, comm), status};
    return apply(real_call(ID_Recv, visit->big), words);
}

int transfer(Visit *visit) {
    const Word *words = visit->words;
    Part parts[2];
    Wait wait = {.visit = visit, .poll = poll_parts, .subject = parts, .patience = patience_at(visit->site)};
    Kind kind = visit->call->kind;
    int seat = peer_seat(visit, visit->call->peer), error;
    if (!find_comm((MPI_Comm)ARGUMENT(visit, comm)) || (seat == NOBODY && kind <= RECEIVE)) {
        return apply(visit->real, words);
    } else if (kind == EXCHANGE) {
        error = (int)words[8] == MPI_PROC_NULL ? send_only(&wait, words + 5, words[11])
                                               : send_and_receive(&wait, words, words + 5, words[11]);
    } else if (kind == REPLACE) {
        Word in[] = {words[0], words[1], words[2], words[5], words[6]};
        error = (int)words[5] == MPI_PROC_NULL ? send_only(&wait, in, words[8]) : replace(&wait);
    } else {
        error = begin_part(&wait, visit->call->twin, words, seat, kind == RECEIVE ? words[6] : (Word)MPI_STATUS_IGNORE);
        ring(seat);
        if (!error) error = await(&wait);
    }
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
    int seat = call->peer ? peer_seat(visit, call->peer) : NOWHERE;
    if (requests) note_request(*requests, seat);
    if (seat >= 0) ring(seat);
    else ring_watchers();
    return error;
}

typedef struct {
    Function twin;
    Word words[WORDS];
    int *flag;
} Test;

static int poll_twin(Wait *wait, int *done) {
    Test *test = wait->subject;
    int error = apply(test->twin, test->words);
    *done = !error && *test->flag;
    return error;
}

int complete(Visit *visit) {
    const Call *call = visit->call;
    int flag = 0, at = calls[call->twin].flag - 1;
    Test test = {.twin = real_call(call->twin, false), .flag = call->flag ? (int *)ARGUMENT(visit, flag) : &flag};
    for (int nth = 0; nth < 6; nth++) test.words[nth + (!call->flag && nth >= at)] = visit->words[nth];
    test.words[at] = (Word)test.flag;
    Wait wait = {.visit = visit, .poll = poll_twin, .subject = &test, .patience = patience_at(visit->site)};
    wait.requests = MAX(0, request_count(visit));
    for (int nth = 0; nth < wait.requests; nth++)
        add_partner(&wait, seat_of_request(((MPI_Request *)ARGUMENT(visit, request))[nth]));
    if (call->peer) add_partner(&wait, peer_seat(visit, call->peer));
    int error = await(&wait);
    learn(visit->site, visit->waited);
    return error;
}
