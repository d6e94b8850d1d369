! Rank 1 tests in a bare loop for a message that rank 0 sends late.
program loops
  use mpi
  implicit none
  integer :: rank, word, request, error
  logical :: done
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  if (rank == 0) then
    call sleep(1)
    call MPI_Send(rank, 1, MPI_INTEGER, 1, 0, MPI_COMM_WORLD, error)
  else
    call MPI_Irecv(word, 1, MPI_INTEGER, 0, 0, MPI_COMM_WORLD, request, error)
    done = .false.
    do while (.not. done)
      call MPI_Test(request, done, MPI_STATUS_IGNORE, error)
    end do
  end if
  call MPI_Finalize(error)
end program
