/* Every call that the library sees: its C name, its Fortran name, its kind, and which argument is what, counted
 * from 1. A BIG row also has a large-count form in MPI 4. entry.c makes all wrappers from this table. */

CALL(Init, init, START)
CALL(Init_thread, init_thread, START)
CALL(Finalize, finalize, FINISH)
CALL(Abort, abort, ABORT)
CALL(Pcontrol, pcontrol, CONTROL)

/* `twin` is the form that does not block. */
BIG(Send, send, SEND, .peer = 4, .comm = 6, .twin = ID_Isend)
BIG(Ssend, ssend, SEND, .peer = 4, .comm = 6, .twin = ID_Issend)
BIG(Rsend, rsend, SEND, .peer = 4, .comm = 6, .twin = ID_Irsend)
BIG(Recv, recv, RECEIVE, .peer = 4, .comm = 6)
BIG(Sendrecv, sendrecv, EXCHANGE, .peer = 4, .comm = 11)
BIG(Sendrecv_replace, sendrecv_replace, REPLACE, .count = 2, .type = 3, .peer = 4, .comm = 8)

BIG(Bsend, bsend, POST, .peer = 4, .comm = 6)
BIG(Isend, isend, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Issend, issend, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Irsend, irsend, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Ibsend, ibsend, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Irecv, irecv, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Send_init, send_init, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Ssend_init, ssend_init, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Recv_init, recv_init, POST, .peer = 4, .comm = 6, .request = 7)
BIG(Mrecv, mrecv, POST)
BIG(Imrecv, imrecv, POST, .request = 4)
CALL(Ibarrier, ibarrier, POST, .request = 2)
BIG(Ibcast, ibcast, POST, .request = 6)
BIG(Ireduce, ireduce, POST, .request = 8)
BIG(Iallreduce, iallreduce, POST, .request = 7)
BIG(Igather, igather, POST, .request = 9)
BIG(Iscatter, iscatter, POST, .request = 9)
BIG(Iallgather, iallgather, POST, .request = 8)
BIG(Ialltoall, ialltoall, POST, .request = 8)
BIG(Ialltoallv, ialltoallv, POST, .request = 10)
CALL(Start, start, RESTART, .request = 1)
CALL(Startall, startall, RESTART, .count = 1, .request = 2)

/* A twin here takes the same arguments, with a flag put in at its `flag`. Testsome's count serves as its flag. */
CALL(Wait, wait, WAIT, .request = 1, .twin = ID_Test)
CALL(Waitall, waitall, WAIT, .count = 1, .request = 2, .twin = ID_Testall)
CALL(Waitany, waitany, WAIT, .count = 1, .request = 2, .twin = ID_Testany)
CALL(Waitsome, waitsome, WAIT, .count = 1, .request = 2, .twin = ID_Testsome, .flag = 3)
CALL(Probe, probe, WAIT, .peer = 1, .comm = 3, .twin = ID_Iprobe)
CALL(Mprobe, mprobe, WAIT, .peer = 1, .comm = 3, .twin = ID_Improbe)
CALL(Test, test, TEST, .request = 1, .flag = 2)
CALL(Testall, testall, TEST, .count = 1, .request = 2, .flag = 3)
CALL(Testany, testany, TEST, .count = 1, .request = 2, .flag = 4)
CALL(Testsome, testsome, TEST, .count = 1, .request = 2, .flag = 3)
CALL(Iprobe, iprobe, TEST, .peer = 1, .comm = 3, .flag = 4)
CALL(Improbe, improbe, TEST, .peer = 1, .comm = 3, .flag = 4)

/* No rank can leave these before all have come, unless the `count`, or one of the `counts`, is zero. */
CALL(Barrier, barrier, ALL_MEET, .comm = 1)
BIG(Allreduce, allreduce, ALL_MEET, .count = 3, .type = 4, .comm = 6)
BIG(Allgather, allgather, ALL_MEET, .count = 5, .type = 6, .comm = 7)
BIG(Allgatherv, allgatherv, ALL_MEET, .counts = 5, .type = 7, .comm = 8)
BIG(Alltoall, alltoall, ALL_MEET, .count = 5, .type = 6, .comm = 7)
BIG(Reduce_scatter, reduce_scatter, ALL_MEET, .counts = 3, .type = 4, .comm = 6)
BIG(Reduce_scatter_block, reduce_scatter_block, ALL_MEET, .count = 3, .type = 4, .comm = 6)

/* No rank can leave these before the root, its `peer`, has come. */
BIG(Bcast, bcast, FROM_ROOT, .count = 2, .type = 3, .peer = 4, .comm = 5)
BIG(Scatter, scatter, FROM_ROOT, .count = 5, .type = 6, .peer = 7, .comm = 8)
BIG(Scatterv, scatterv, FROM_ROOT, .count = 6, .type = 7, .peer = 8, .comm = 9)

/* Some ranks may leave these early. A rank must wait for those from which it gets data. */
BIG(Reduce, reduce, TO_ROOT, .count = 3, .type = 4, .peer = 6, .comm = 7)
BIG(Gather, gather, TO_ROOT, .count = 5, .type = 6, .peer = 7, .comm = 8)
BIG(Gatherv, gatherv, TO_ROOT, .counts = 5, .type = 7, .peer = 8, .comm = 9)
BIG(Alltoallv, alltoallv, FROM_SOME, .counts = 6, .type = 8, .comm = 9)
BIG(Scan, scan, FROM_BELOW, .count = 3, .type = 4, .comm = 6)
BIG(Exscan, exscan, FROM_BELOW, .count = 3, .type = 4, .comm = 6)

/* The library does not know whom a rank must wait for in these. */
BIG(Alltoallw, alltoallw, COLLECTIVE, .comm = 9)
BIG(Neighbor_allgather, neighbor_allgather, COLLECTIVE, .comm = 7)
BIG(Neighbor_allgatherv, neighbor_allgatherv, COLLECTIVE, .comm = 8)
BIG(Neighbor_alltoall, neighbor_alltoall, COLLECTIVE, .comm = 7)
BIG(Neighbor_alltoallv, neighbor_alltoallv, COLLECTIVE, .comm = 9)
BIG(Neighbor_alltoallw, neighbor_alltoallw, COLLECTIVE, .comm = 9)

CALL(Comm_dup, comm_dup, COLLECTIVE, .comm = 1, .child = 2)
CALL(Comm_dup_with_info, comm_dup_with_info, COLLECTIVE, .comm = 1, .child = 3)
CALL(Comm_create, comm_create, COLLECTIVE, .comm = 1, .child = 3)
CALL(Comm_split, comm_split, COLLECTIVE, .comm = 1, .child = 4)
CALL(Comm_split_type, comm_split_type, COLLECTIVE, .comm = 1, .child = 5)
CALL(Cart_create, cart_create, COLLECTIVE, .comm = 1, .child = 6)
CALL(Cart_sub, cart_sub, COLLECTIVE, .comm = 1, .child = 3)
CALL(Graph_create, graph_create, COLLECTIVE, .comm = 1, .child = 6)
CALL(Dist_graph_create, dist_graph_create, COLLECTIVE, .comm = 1, .child = 9)
CALL(Dist_graph_create_adjacent, dist_graph_create_adjacent, COLLECTIVE, .comm = 1, .child = 10)

BIG(Win_create, win_create, WINDOW, .comm = 5)
BIG(Win_allocate, win_allocate, WINDOW, .comm = 4)
CALL(Win_create_dynamic, win_create_dynamic, WINDOW, .comm = 2)

#undef CALL
#undef BIG
