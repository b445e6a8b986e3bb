! The modules' codes, texts and optional arguments, and blocks and probes, on one rank.
program calls
  use, intrinsic :: iso_c_binding
  use mpi_f08
  use clferry
  use clferry_mpi
  implicit none

  integer(c_size_t), parameter :: one = 1, cell = 4
  integer(c_int32_t), target :: cells(-1:3) = [0, 10, 11, 12, 0], received(5) = 0
  type(c_ptr) :: ferry, comm, halos, requests(2)
  type(clferry_block) :: blocks(1)
  type(clferry_status) :: status
  character(:), allocatable :: route
  integer(c_size_t) :: bytes

  call MPI_Init()
  call expect(clferry_create_with(ferry), CL_SUCCESS)
  call expect(clferry_comm_create(ferry, MPI_COMM_WORLD, comm), CL_SUCCESS)
  call expect(clferry_exchange_create(ferry, halos), CL_SUCCESS)

  blocks(1) = clferry_block(clferry_host_place(c_loc(cells)), stored=row(-1, 5), owned=row(0, 3), wanted=row(-1, 6))
  call expect(clferry_exchange_add_blocks(halos, blocks, one, cell, corners=0), CL_INVALID_VALUE)
  if (index(clferry_last_error(), 'block 0 wants') == 0) error stop 'the error does not name the block'
  blocks(1)%wanted = row(-1, 5)
  call expect(clferry_exchange_add_rank_blocks(halos, comm, blocks, one, cell, [3 * one, 0 * one, 0 * one], 0, 0), CL_SUCCESS)
  call expect(clferry_exchange_run(halos), CL_SUCCESS)
  call expect(clferry_exchange_report(halos), CL_SUCCESS)
  call expect(clferry_exchange_report(halos, route, bytes), CL_SUCCESS)
  if (route /= 'staged' .or. bytes /= 8 .or. any(cells /= [12, 10, 11, 12, 10])) error stop 'the halos are wrong'

  call expect(clferry_isend(comm, clferry_host_place(c_loc(cells)), 3 * cell, 0, 7, requests(1)), CL_SUCCESS)
  call expect(clferry_probe(comm, MPI_ANY_SOURCE, MPI_ANY_TAG, status, bytes), CL_SUCCESS)
  call expect(clferry_irecv(comm, clferry_host_place(c_loc(received)), bytes, status%rank, status%tag, requests(2)), CL_SUCCESS)
  call expect(clferry_request_wait_all(requests, 2 * one), CL_SUCCESS)
  if (any(received /= [12, 10, 11, 0, 0])) error stop 'the message is wrong'

  ! These must get past the arguments that are left out, to the one that is wrong.
  call expect(clferry_alloc(ferry, c_null_ptr, cell, mem=requests(1)), CL_INVALID_COMMAND_QUEUE)
  if (clferry_copy_cuda(c_null_ptr, src=c_loc(cells), dst=c_loc(received), size=cell) == CL_SUCCESS) error stop 'it has no engine'

  call clferry_exchange_destroy(halos)
  call clferry_comm_destroy(comm)
  call clferry_destroy(ferry)
  call MPI_Finalize()

contains

  type(clferry_box) function row(origin, length)
    integer, intent(in) :: origin, length
    row = clferry_box([origin, 0, 0], [length, 1, 1])
  end function

  subroutine expect(code, expected)
    integer(c_int), intent(in) :: code, expected
    if (code == expected) return
    print '(a, i0, a, i0, 2a)', 'the code is ', code, ', not ', expected, ': ', clferry_last_error()
    error stop
  end subroutine
end program
