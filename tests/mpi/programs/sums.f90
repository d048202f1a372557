! Runs on MPICH's Fortran library, which calls the C functions.
program sums
  use mpi
  implicit none
  integer :: error, rank, ranks, got, op, status(MPI_STATUS_SIZE)
  integer(kind=MPI_ADDRESS_KIND) :: greatest_tag
  double precision :: values(2)
  logical :: found

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  values = [rank + 0.5d0, 1d0]
  call MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  if (values(1) /= ranks * ranks / 2d0 .or. values(2) /= ranks) stop 3
  call MPI_Sendrecv(rank, 1, MPI_INTEGER, mod(rank + 1, ranks), 4, got, 1, MPI_INTEGER, MPI_ANY_SOURCE, 4, &
                    MPI_COMM_WORLD, status, error)
  if (got /= mod(rank + ranks - 1, ranks) .or. status(MPI_SOURCE) /= got) stop 4
  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, greatest_tag, found, error)
  if (.not. found .or. greatest_tag /= huge(0)) stop 5
  call MPI_Op_create(keep_first, .false., op, error)
  call MPI_Allreduce(rank + 7, got, 1, MPI_INTEGER, op, MPI_COMM_WORLD, error)
  if (got /= 7) stop 6
  if (rank == 0) print '(a, i0, a)', 'Fortran on ', ranks, ' ranks'
  call MPI_Finalize(error)

contains

  subroutine keep_first(first, second, length, datatype)
    integer :: length, datatype, first(length), second(length)
    second = first
  end subroutine
end program
