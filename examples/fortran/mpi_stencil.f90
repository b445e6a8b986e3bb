! A five-point stencil on a torus that is cut among the ranks, on OpenCL devices. Each rank checks its
! block against a run of the whole grid on the host.
!
!     mpifort PREFIX/include/clferry{,_mpi}.f90 opencl_setup.f90 mpi_stencil.f90 $(pkg-config --libs clferry-mpi)
!     mpiexec -n 4 ./a.out [DEVICE]
program mpi_stencil
  use, intrinsic :: iso_c_binding
  use mpi_f08
  use clferry_mpi
  use opencl_setup
  implicit none

  character(*), parameter :: source = 'kernel void step_cells(global const int *now, global int *next) {' // &
    'size_t pitch = get_global_size(0) + 2, i = (get_global_id(1) + 1) * pitch + get_global_id(0) + 1;' // &
    'next[i] = (now[i - 1] + 2 * now[i + 1] + 3 * now[i - pitch] + 4 * now[i + pitch]) % 1009; }'
  integer, parameter :: width = 203, height = 101, steps = 20
  integer(c_size_t), parameter :: cell = 4, start = 0
  type(clferry_grid), parameter :: grid = clferry_grid(size=[width, height, 0], halo=[1, 1, 0])
  integer(c_int32_t) :: world(width, height)
  integer(c_int32_t), allocatable, target :: block(:, :)
  integer(c_size_t) :: first(3), n(3), bytes
  type(c_ptr) :: ferry, comm, queue, kernel, cells(0:1), halos(0:1)
  type(MPI_Comm) :: torus
  integer :: counts(2) = 0, ranks, rank, i, now

  call MPI_Init()
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call MPI_Dims_create(ranks, 2, counts)
  call MPI_Cart_create(MPI_COMM_WORLD, 2, counts, [.true., .true.], .true., torus)
  call MPI_Comm_rank(torus, rank)
  call check(clferry_create(ferry))
  call check(clferry_comm_create(ferry, torus, comm))
  call check(clferry_comm_block(comm, grid, first, n))

  world = reshape([(mod(i * i, 1009), i = 1, width * height)], shape(world))
  allocate(block(0:n(1) + 1, 0:n(2) + 1), source=0)
  block(1:n(1), 1:n(2)) = world(first(1) + 1:first(1) + n(1), first(2) + 1:first(2) + n(2))
  bytes = cell * size(block)
  queue = open_queue(1)
  kernel = build_kernel(source)
  ! The two generations take turns, so each has an exchange that is described once.
  do i = 0, 1
    call check(clferry_alloc(ferry, queue, bytes, mem=cells(i)))
    call check(clferry_exchange_create(ferry, halos(i)))
    call check(clferry_exchange_add_rank_halos(halos(i), comm, grid, cell, clferry_buffer_place(queue, cells(i)), 0))
  end do
  call check(clferry_write(ferry, c_loc(block), queue, cells(0), start, bytes))

  do i = 0, steps - 1
    now = mod(i, 2)
    call check(clferry_exchange_start(halos(now)))
    call check(clferry_exchange_join(halos(now)))
    call launch(queue, kernel, [cells(now), cells(1 - now)], n(1:2))
    world = mod(cshift(world, -1, 1) + 2 * cshift(world, 1, 1) + 3 * cshift(world, -1, 2) + 4 * cshift(world, 1, 2), 1009)
  end do

  call check(clferry_read(ferry, queue, cells(mod(steps, 2)), start, c_loc(block), bytes))
  if (any(block(1:n(1), 1:n(2)) /= world(first(1) + 1:first(1) + n(1), first(2) + 1:first(2) + n(2)))) error stop 'wrong'
  if (rank == 0) print '(a, i0, a)', 'the stencil is right on ', ranks, ' ranks'
  do i = 0, 1
    call check(clferry_exchange_wait(halos(i)))
    call clferry_exchange_destroy(halos(i))
  end do
  call clferry_comm_destroy(comm)
  call clferry_destroy(ferry)
  call MPI_Finalize()
end program
