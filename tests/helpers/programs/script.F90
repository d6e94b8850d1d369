! The same calls as script.c.
program script
#if defined(F08)
  use mpi_f08
  implicit none
  type(MPI_Comm) :: part
  type(MPI_Request) :: requests(2)
#else
#if defined(MODULE)
  use mpi
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
  integer :: part, requests(2)
#endif
  integer :: rank, other, out, total, nth, e
  integer, volatile :: in
  logical :: flag
  call MPI_Init(e)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
  other = 1 - rank; out = rank + 1; total = 0
  do nth = 1, 3
    call MPI_Barrier(MPI_COMM_WORLD, e)
  end do
  do nth = 1, 4
    in = out
    call MPI_Bcast(in, 1, MPI_INTEGER, 1, MPI_COMM_WORLD, e); total = total + in
  end do
  do nth = 1, 5
    call MPI_Allreduce(out, in, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, e); total = total + in
  end do
  do nth = 1, 6
    call MPI_Sendrecv(out, 1, MPI_INTEGER, other, 0, in, 1, MPI_INTEGER, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, e)
    total = total + in
  end do
  do nth = 1, 7
    call MPI_Irecv(in, 1, MPI_INTEGER, other, 1, MPI_COMM_WORLD, requests(1), e)
    call MPI_Isend(out, 1, MPI_INTEGER, other, 1, MPI_COMM_WORLD, requests(2), e)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, e); total = total + in
  end do
  call MPI_Send(out, 1, MPI_INTEGER, other, 2, MPI_COMM_WORLD, e)
  call MPI_Probe(other, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE, e)
  call MPI_Iprobe(other, 2, MPI_COMM_WORLD, flag, MPI_STATUS_IGNORE, e)
  call MPI_Recv(in, 1, MPI_INTEGER, other, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE, e); total = total + in
  call MPI_Test(requests(1), flag, MPI_STATUS_IGNORE, e)
  call MPI_Comm_split(MPI_COMM_WORLD, 0, other, part, e)
  call MPI_Reduce(out, in, 1, MPI_INTEGER, MPI_SUM, 1, part, e); total = total + in
  if (rank == 0) print '(i0)', total
  call MPI_Finalize(e)
end program
