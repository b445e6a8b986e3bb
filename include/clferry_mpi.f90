! clferry between MPI ranks, for Fortran 2018. Each procedure is the C call of the same name, which
! clferry_mpi.h documents. Compile this file with `mpifort` after clferry.f90, or link CMake's target
! clferry::fortran_mpi.
!
! SPDX-License-Identifier: MIT OR Apache-2.0
module clferry_mpi
  use, intrinsic :: iso_c_binding
  use clferry
  implicit none
  private :: create_from_integer, create_from_type

  ! It takes a communicator of the module `mpi` or of `mpi_f08`.
  interface clferry_comm_create
    module procedure create_from_integer, create_from_type
  end interface

  ! scripts/declarations.py writes this from the C headers.
  type, bind(c) :: clferry_status
    integer(c_int) :: rank = 0
    integer(c_int) :: tag = 0
  end type

  interface
    integer(c_int) function clferry_comm_create_f(engine, mpi, comm) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_int), value :: mpi
      type(c_ptr), intent(out) :: comm
    end function

    subroutine clferry_comm_destroy(comm) bind(c)
      import
      type(c_ptr), value :: comm
    end subroutine

    integer(c_int) function clferry_send(comm, src, size, rank, tag) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: src
      integer(c_size_t), value :: size
      integer(c_int), value :: rank, tag
    end function

    integer(c_int) function clferry_recv(comm, dst, size, rank, tag, status) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: dst
      integer(c_size_t), value :: size
      integer(c_int), value :: rank, tag
      type(clferry_status), intent(out), optional :: status
    end function

    integer(c_int) function clferry_sendrecv(comm, src, src_size, to, send_tag, dst, dst_size, from, &
        recv_tag, status) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: src, dst
      integer(c_size_t), value :: src_size, dst_size
      integer(c_int), value :: to, send_tag, from, recv_tag
      type(clferry_status), intent(out), optional :: status
    end function

    integer(c_int) function clferry_isend(comm, src, size, rank, tag, request) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: src
      integer(c_size_t), value :: size
      integer(c_int), value :: rank, tag
      type(c_ptr), intent(out) :: request
    end function

    integer(c_int) function clferry_irecv(comm, dst, size, rank, tag, request) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: dst
      integer(c_size_t), value :: size
      integer(c_int), value :: rank, tag
      type(c_ptr), intent(out) :: request
    end function

    integer(c_int) function clferry_request_wait(request, status) bind(c)
      import
      type(c_ptr), value :: request
      type(clferry_status), intent(out), optional :: status
    end function

    integer(c_int) function clferry_request_test(request, ended, status) bind(c)
      import
      type(c_ptr), value :: request
      integer(c_int), intent(out) :: ended
      type(clferry_status), intent(out), optional :: status
    end function

    integer(c_int) function clferry_request_wait_all(requests, count, statuses) bind(c)
      import
      type(c_ptr), intent(inout) :: requests(*)
      integer(c_size_t), value :: count
      type(clferry_status), intent(inout), optional :: statuses(*)
    end function

    integer(c_int) function clferry_request_wait_any(requests, count, index, status) bind(c)
      import
      type(c_ptr), intent(inout) :: requests(*)
      integer(c_size_t), value :: count
      integer(c_size_t), intent(out) :: index
      type(clferry_status), intent(out), optional :: status
    end function

    integer(c_int) function clferry_probe(comm, rank, tag, status, size) bind(c)
      import
      type(c_ptr), value :: comm
      integer(c_int), value :: rank, tag
      type(clferry_status), intent(out), optional :: status
      integer(c_size_t), intent(out), optional :: size
    end function

    integer(c_int) function clferry_iprobe(comm, rank, tag, found, status, size) bind(c)
      import
      type(c_ptr), value :: comm
      integer(c_int), value :: rank, tag
      integer(c_int), intent(out) :: found
      type(clferry_status), intent(out), optional :: status
      integer(c_size_t), intent(out), optional :: size
    end function

    integer(c_int) function clferry_exchange_add_send(exchange, comm, src, region, rank, tag) &
        bind(c)
      import
      type(c_ptr), value :: exchange, comm
      type(clferry_rect), intent(in) :: src
      integer(c_size_t), intent(in) :: region(3)
      integer(c_int), value :: rank, tag
    end function

    integer(c_int) function clferry_exchange_add_recv(exchange, comm, dst, region, rank, tag) &
        bind(c)
      import
      type(c_ptr), value :: exchange, comm
      type(clferry_rect), intent(in) :: dst
      integer(c_size_t), intent(in) :: region(3)
      integer(c_int), value :: rank, tag
    end function

    integer(c_int) function clferry_exchange_add_rank_blocks(exchange, comm, blocks, count, &
        cell_size, period, corners, tag) bind(c)
      import
      type(c_ptr), value :: exchange, comm
      type(clferry_block), intent(in) :: blocks(*)
      integer(c_size_t), value :: count, cell_size
      integer(c_size_t), intent(in), optional :: period(3)
      integer(c_int), value :: corners, tag
    end function

    integer(c_int) function clferry_comm_block(comm, grid, origin, size) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_grid), intent(in) :: grid
      integer(c_size_t), intent(out), optional :: origin(3), size(3)
    end function

    integer(c_int) function clferry_exchange_add_rank_halos(exchange, comm, grid, cell_size, block, &
        tag) bind(c)
      import
      type(c_ptr), value :: exchange, comm
      type(clferry_grid), intent(in) :: grid
      integer(c_size_t), value :: cell_size
      type(clferry_place), intent(in) :: block
      integer(c_int), value :: tag
    end function

    integer(c_int) function clferry_comm_broadcast(comm, place, size, root) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: place
      integer(c_size_t), value :: size
      integer(c_int), value :: root
    end function

    integer(c_int) function clferry_comm_all_gather(comm, src, dst, size) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: src, dst
      integer(c_size_t), value :: size
    end function

    integer(c_int) function clferry_comm_all_to_all(comm, src, dst, size) bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: src, dst
      integer(c_size_t), value :: size
    end function

    integer(c_int) function clferry_comm_all_reduce(comm, src, dst, length, data_type, operation) &
        bind(c)
      import
      type(c_ptr), value :: comm
      type(clferry_place), intent(in) :: src, dst
      integer(c_size_t), value :: length
      integer(c_int), value :: data_type, operation
    end function
  end interface
  ! The generated part ends here.

contains

  integer(c_int) function create_from_integer(engine, handle, comm) result(code)
    type(c_ptr), intent(in) :: engine
    integer, intent(in) :: handle
    type(c_ptr), intent(out) :: comm
    code = clferry_comm_create_f(engine, int(handle, c_int), comm)
  end function

  integer(c_int) function create_from_type(engine, handle, comm) result(code)
    use mpi_f08, only: MPI_Comm
    type(c_ptr), intent(in) :: engine
    type(MPI_Comm), intent(in) :: handle
    type(c_ptr), intent(out) :: comm
    code = create_from_integer(engine, handle%MPI_VAL, comm)
  end function
end module
