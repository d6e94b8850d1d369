/* mix SEED STEPS: a random mix of all the calls that the library sees, but for those that end a run or stop sleep.
 * Each rank prints a hash of all that it received, and how often it made each call. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST = 20000, RANKS = 8, COMMS = 6 };
static struct { const char *name; long count; } tally[128];
static uint64_t shared, hash;
static double out[MOST * RANKS], in[MOST * RANKS];
static MPI_Comm comm, comms[COMMS];
static int rank, size, left, right, n, counts[RANKS], places[RANKS];
#define D MPI_DOUBLE
#define M(name, ...) (count("MPI_" #name), MPI_##name(__VA_ARGS__))

static void count(const char *name) {
    int nth = 0;
    while (tally[nth].name && strcmp(tally[nth].name, name)) nth++;
    tally[nth].name = name, tally[nth].count++;
}

/* The same on all ranks. */
static int draw(int below) { return (int)(((shared = shared * 6364136223846793005u + 1) >> 33) % (unsigned)below); }

static void take(const void *data, size_t bytes) {
    for (const unsigned char *at = data; bytes--; at++) hash = (hash ^ *at) * 1099511628211u;
}

static void take_status(MPI_Status *status) {
    int seen[3] = {status->MPI_SOURCE, status->MPI_TAG};
    MPI_Get_count(status, D, &seen[2]);
    take(seen, sizeof seen);
}

static void finish(int how, int count_, MPI_Request *requests) {
    MPI_Status statuses[2];
    int done = 0, index, indices[2], flag;
    while (done < count_) switch (how) {
        case 0: M(Wait, &requests[done++], statuses); break;
        case 1: M(Waitall, count_, requests, statuses), done = count_; break;
        case 2: M(Waitany, count_, requests, &index, statuses), done++; break;
        case 3: M(Waitsome, count_, requests, &index, indices, statuses), done += index; break;
        case 4: M(Test, &requests[done], &flag, statuses), done += flag; break;
        case 5: M(Testall, count_, requests, &flag, statuses), done = flag * count_; break;
        case 6: M(Testany, count_, requests, &index, &flag, statuses), done += flag; break;
        default: M(Testsome, count_, requests, &index, indices, statuses), done += index;
    }
}

static void messages(int kind, int how, int tag) {
    MPI_Request r[2];
    MPI_Status status = {0};
    MPI_Message message;
    int flag = 0, from = how % 2 ? MPI_ANY_SOURCE : left;
    int up = rank + 1 < size ? right : MPI_PROC_NULL, down = rank ? left : MPI_PROC_NULL;
    switch (kind) {
    case 0: M(Sendrecv, out, n, D, right, tag, in, n, D, from, tag, comm, &status); break;
    case 1: M(Sendrecv, out, n, D, up, tag, in, n, D, down, tag, comm, &status); break;
    case 2: case 3:
        memcpy(in, out, (size_t)n * sizeof *in);
        M(Sendrecv_replace, in, n, D, kind == 2 ? right : up, tag, kind == 2 ? left : down, tag, comm, &status);
        break;
    case 4: M(Recv, in, n, D, down, tag, comm, &status), M(Send, out, n, D, up, tag, comm); break;
    case 5: M(Ssend, out, n, D, up, tag, comm), M(Recv, in, n, D, down, tag, comm, &status); break;
    case 6: M(Bsend, out, n, D, right, tag, comm), M(Recv, in, n, D, from, tag, comm, &status); break;
    case 7:
        M(Irecv, in, n, D, from, tag, comm, r), M(Isend, out, n, D, right, tag, comm, r + 1), finish(how, 2, r);
        break;
    case 8:
        M(Irecv, in, n, D, left, tag, comm, r), M(Ibsend, out, n, D, right, tag, comm, r + 1), finish(how, 2, r);
        break;
    case 9:
        M(Irecv, in, n, D, left, tag, comm, r), M(Barrier, comm);
        if (how % 2) M(Rsend, out, n, D, right, tag, comm), finish(how, 1, r);
        else M(Irsend, out, n, D, right, tag, comm, r + 1), finish(how, 2, r);
        break;
    case 10:
        M(Recv_init, in, n, D, left, tag, comm, r);
        how % 2 ? M(Send_init, out, n, D, right, tag, comm, r + 1) : M(Ssend_init, out, n, D, right, tag, comm, r + 1);
        M(Startall, 2, r), finish(how, 2, r), M(Start, r), M(Start, r + 1), finish(1, 2, r);
        MPI_Request_free(r), MPI_Request_free(r + 1);
        break;
    case 11:
        M(Issend, out, n, D, right, tag, comm, r);
        if (how < 4) M(Probe, from, tag, comm, &status);
        else while (!flag) M(Iprobe, from, tag, comm, &flag, &status);
        M(Recv, in, n, D, status.MPI_SOURCE, tag, comm, MPI_STATUS_IGNORE), finish(how, 1, r);
        break;
    default:
        M(Isend, out, n, D, right, tag, comm, r);
        if (how < 4)
            M(Mprobe, from, tag, comm, &message, &status), M(Mrecv, in, n, D, &message, &status), finish(how, 1, r);
        else {
            while (!flag) M(Improbe, from, tag, comm, &flag, &message, &status);
            M(Imrecv, in, n, D, &message, r + 1), finish(how, 2, r);
        }
    }
    take_status(&status);
}

static void collective(int kind, int how, int root) {
    MPI_Request r;
    MPI_Datatype types[RANKS];
    int bytes[RANKS];
    for (int nth = 0; nth < size; nth++) types[nth] = D, bytes[nth] = places[nth] * 8;
    if (kind < 2 && rank == root) memcpy(in, out, (size_t)n * sizeof *in);
    switch (kind) {
    case 0: M(Bcast, in, n, D, root, comm); break;
    case 1: M(Ibcast, in, n, D, root, comm, &r), finish(how, 1, &r); break;
    case 2: M(Barrier, comm); break;
    case 3: M(Allreduce, out, in, n, D, MPI_SUM, comm); break;
    case 4: memcpy(in, out, (size_t)n * sizeof *in), M(Allreduce, MPI_IN_PLACE, in, n, D, MPI_SUM, comm); break;
    case 5: M(Reduce, out, in, n, D, MPI_SUM, root, comm); break;
    case 6: M(Allgather, out, n, D, in, n, D, comm); break;
    case 7: M(Allgatherv, out, n, D, in, counts, places, D, comm); break;
    case 8: M(Alltoall, out, n, D, in, n, D, comm); break;
    case 9: M(Alltoallv, out, counts, places, D, in, counts, places, D, comm); break;
    case 10: M(Alltoallw, out, counts, bytes, types, in, counts, bytes, types, comm); break;
    case 11: M(Reduce_scatter, out, in, counts, D, MPI_SUM, comm); break;
    case 12: M(Reduce_scatter_block, out, in, n, D, MPI_SUM, comm); break;
    case 13: M(Scatter, out, n, D, in, n, D, root, comm); break;
    case 14: M(Scatterv, out, counts, places, D, in, n, D, root, comm); break;
    case 15: M(Gather, out, n, D, in, n, D, root, comm); break;
    case 16: M(Gatherv, out, n, D, in, counts, places, D, root, comm); break;
    case 17: M(Scan, out, in, n, D, MPI_SUM, comm); break;
    case 18: M(Exscan, out, in, n, D, MPI_SUM, comm); break;
    case 19: M(Ibarrier, comm, &r), finish(how, 1, &r); break;
    case 20: M(Iallreduce, out, in, n, D, MPI_SUM, comm, &r), finish(how, 1, &r); break;
    case 21: M(Ireduce, out, in, n, D, MPI_SUM, root, comm, &r), finish(how, 1, &r); break;
    case 22: M(Igather, out, n, D, in, n, D, root, comm, &r), finish(how, 1, &r); break;
    case 23: M(Iscatter, out, n, D, in, n, D, root, comm, &r), finish(how, 1, &r); break;
    case 24: M(Iallgather, out, n, D, in, n, D, comm, &r), finish(how, 1, &r); break;
    case 25: M(Ialltoall, out, n, D, in, n, D, comm, &r), finish(how, 1, &r); break;
    default: M(Ialltoallv, out, counts, places, D, in, counts, places, D, comm, &r), finish(how, 1, &r);
    }
    /* What these leave in a buffer that gets no result is not defined. */
    if (kind == 18 ? rank == 0 : (kind == 5 || kind == 21) && rank != root) memset(in, 0, (size_t)n * sizeof *in);
}

/* On a line of ranks, whose ends have one neighbour. */
static void neighbours(int kind) {
    MPI_Comm line;
    MPI_Datatype types[2] = {D, D};
    MPI_Aint bytes[2] = {0, 8 * n};
    int both[2] = {n, n}, at[2] = {0, n}, open = 0;
    M(Cart_create, comm, 1, &size, &open, 0, &line);
    if (kind == 0) M(Neighbor_allgather, out, n, D, in, n, D, line);
    if (kind == 1) M(Neighbor_allgatherv, out, n, D, in, both, at, D, line);
    if (kind == 2) M(Neighbor_alltoall, out, n, D, in, n, D, line);
    if (kind == 3) M(Neighbor_alltoallv, out, both, at, D, in, both, at, D, line);
    if (kind == 4) M(Neighbor_alltoallw, out, both, bytes, types, in, both, bytes, types, line);
    MPI_Comm_free(&line);
}

static MPI_Comm new_comm(int kind) {
    MPI_Comm made, line;
    MPI_Group group;
    int one = 1, zero = 0, none[RANKS] = {0};
    switch (kind) {
    case 0: M(Comm_dup, comm, &made); break;
    case 1: M(Comm_dup_with_info, comm, MPI_INFO_NULL, &made); break;
    case 2: M(Comm_split, comm, rank % 2, -rank, &made); break;
    case 3: M(Comm_split_type, comm, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &made); break;
    case 4: MPI_Comm_group(comm, &group), M(Comm_create, comm, group, &made), MPI_Group_free(&group); break;
    case 5: M(Cart_create, comm, 1, &size, &one, 0, &line), M(Cart_sub, line, &one, &made), MPI_Comm_free(&line); break;
    case 6: M(Graph_create, comm, size, none, none, 0, &made); break;
    case 7: M(Dist_graph_create, comm, 1, &rank, &one, &right, &one, MPI_INFO_NULL, zero, &made); break;
    case 8: M(Dist_graph_create_adjacent, comm, 1, &left, &one, 1, &right, &one, MPI_INFO_NULL, 0, &made); break;
    /* The library does not see this one being made. */
    default: MPI_Comm_group(comm, &group), MPI_Comm_create_group(comm, group, 0, &made), MPI_Group_free(&group);
    }
    return made;
}

int main(int argc, char **argv) {
    static char buffer[64 * MOST * 8];
    int me, all;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &all);
    MPI_Buffer_attach(buffer, sizeof buffer);
    shared = (uint64_t)atoi(argv[1]);
    for (int nth = 0; nth < COMMS; nth++) M(Comm_dup, MPI_COMM_WORLD, &comms[nth]);
    for (int step = 0; step < atoi(argv[2]); step++) {
        int family = draw(20), kind = draw(27 * 13 * 10), how = draw(8), late = draw(2 * all), pause = draw(1500);
        comm = comms[draw(COMMS)], n = (int[]){0, 1, 7, 300, MOST}[draw(5)];
        MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
        left = (rank + size - 1) % size, right = (rank + 1) % size;
        for (int nth = 0; nth < size; nth++) counts[nth] = n, places[nth] = nth * n;
        size_t used = (size_t)n * (size_t)(size + 1);
        for (size_t nth = 0; nth < used; nth++)
            out[nth] = 1.0 / (double)(nth + (size_t)step * 3 + (size_t)me * 7 + 3), in[nth] = 0;
        if (late == me) usleep((useconds_t)pause);
        if (family < 8) messages(kind % 13, how, step);
        else if (family < 17) collective(kind % 27, how, pause % size);
        else if (family == 17) neighbours(kind % 5);
        else {
            /* The first stays whole, and half of the new ones descend from it. */
            int place = 1 + pause % (COMMS - 1);
            MPI_Comm made = new_comm(kind % 10);
            if (how % 2) MPI_Comm_free(&made), M(Comm_dup, comms[0], &made);
            MPI_Comm_free(&comms[place]), comms[place] = made;
        }
        take(in, used * sizeof *in);
    }
    count("MPI_Finalize");
    char line[4096];
    int length = sprintf(line, "%d %016lx", me, hash);
    for (int nth = 0; tally[nth].name; nth++)
        length += sprintf(line + length, " %s=%ld", tally[nth].name, tally[nth].count);
    line[length++] = '\n';
    /* Without Fallow, MPICH 4.0 over TCP often hangs at the end, unless all ranks have just talked to all and paused. */
    if (argc > 3) MPI_Alltoall((int[8]){0}, 1, MPI_INT, (int[8]){0}, 1, MPI_INT, MPI_COMM_WORLD), usleep(200000);
    return (write(1, line, (size_t)length) < 0) | MPI_Finalize();
}
