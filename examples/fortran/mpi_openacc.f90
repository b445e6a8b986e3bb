! Where the calls go in an OpenACC code whose arrays are managed, as with `nvfortran -acc -gpu=mem:managed`.
! A value moves around a ring of cells that is cut among the ranks. Built without OpenACC, it runs on the host.
!
! Given a managed array, MPI would touch it from the host, and move it there page by page. clferry moves
! only the halo, by the GPU's own copies.
program mpi_openacc
  use, intrinsic :: iso_c_binding
  use mpi
  use clferry_mpi
  use opencl_setup, only: check
  implicit none

  integer, parameter :: length = 4000, steps = 1500
  type(clferry_grid) :: grid = clferry_grid(size=[length, 0, 0], halo=[1, 0, 0], periodic=[1, 0, 0])
  real(c_double), allocatable, target :: cells(:), next(:)
  integer(c_size_t) :: first(3), n(3)
  type(c_ptr) :: ferry, comm, halos
  integer :: ranks, error, step, i

  call MPI_Init(error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  grid%blocks(1) = ranks

  ! 1. Once, after MPI_Init.
  call check(clferry_create(ferry))
  call check(clferry_comm_create(ferry, MPI_COMM_WORLD, comm))
  call check(clferry_comm_block(comm, grid, first, n))
  allocate(cells(0:n(1) + 1), next(n(1)))
  cells(1:n(1)) = [(real(first(1) + i - 1, c_double), i = 1, int(n(1)))]

  ! 2. Once for each array, after it is allocated. A managed array needs no `host_data`. For kernels with
  ! `async`, give the place the stream that acc_get_cuda_stream returns. With no GPU, the first call refuses.
  call check(clferry_exchange_create(ferry, halos))
  if (clferry_exchange_add_rank_halos(halos, comm, grid, 8_c_size_t, clferry_cuda_place(c_loc(cells)), 0) /= CL_SUCCESS) then
    call check(clferry_exchange_add_rank_halos(halos, comm, grid, 8_c_size_t, clferry_host_place(c_loc(cells)), 0))
  end if

  do step = 1, steps
    ! 3. At each step, in place of MPI_Isend, MPI_Irecv and MPI_Waitall. The interior overlaps it.
    call check(clferry_exchange_start(halos))
    !$acc parallel loop
    do i = 2, int(n(1))
      next(i) = cells(i - 1)
    end do
    call check(clferry_exchange_wait(halos))
    !$acc kernels
    next(1) = cells(0)
    cells(1:n(1)) = next
    !$acc end kernels
  end do

  if (any(nint(cells(1:n(1))) /= [(modulo(int(first(1)) + i - 1 - steps, length), i = 1, int(n(1)))])) error stop 'wrong'
  if (first(1) == 0) print '(a, i0, a)', 'the ring is right on ', ranks, ' ranks'
  ! 4. Once, before MPI_Finalize.
  call clferry_exchange_destroy(halos)
  call clferry_comm_destroy(comm)
  call clferry_destroy(ferry)
  call MPI_Finalize(error)
end program
