! An array goes to one OpenCL device, from there to another, and both copies are added up. If the
! program was built with OpenACC and runs on an NVIDIA GPU, the array comes from that GPU's memory.
!
!     gfortran -fopenacc PREFIX/include/clferry.f90 opencl_setup.f90 two_devices.f90 $(pkg-config --libs clferry)
!     ./a.out [FROM [TO]]
!
! FROM and TO are indices from `clferry devices`.
program two_devices
  use, intrinsic :: iso_c_binding
  use clferry
  use opencl_setup, only: open_queue, check
  implicit none

  integer(c_size_t), parameter :: length = 1000000, bytes = 4 * length
  integer(c_int32_t), save, target :: values(length), sums(length)
  type(c_ptr) :: ferry, queues(2), buffers(2), host_address
  type(clferry_place) :: source, copies(2)
  integer :: i

  call check(clferry_create(ferry))
  do i = 1, 2
    queues(i) = open_queue(i)
    call check(clferry_alloc(ferry, queues(i), bytes, mem=buffers(i)))
    copies(i) = clferry_buffer_place(queues(i), buffers(i))
  end do

  host_address = c_loc(values)
  !$acc data create(values)
  !$acc parallel loop present(values)
  do i = 1, int(length)
    values(i) = i
  end do
  !$acc host_data use_device(values)
  source = clferry_cuda_place(c_loc(values))
  !$acc end host_data
  ! With no GPU, OpenACC computes in the host's array.
  if (c_associated(source%host, host_address)) source = clferry_host_place(host_address)
  call check(clferry_copy_batch(ferry, [clferry_piece(source, copies(1), bytes)], 1_c_size_t))
  print '(3a, l1)', 'to the first device by ', clferry_last_route(), '; from an OpenACC GPU: ', c_associated(source%mem)
  !$acc end data

  call check(clferry_copy(ferry, queues(1), buffers(1), 0_c_size_t, queues(2), buffers(2), 0_c_size_t, bytes))
  call check(clferry_reduce(ferry, copies, clferry_host_place(c_loc(sums)), 2_c_size_t, length, CLFERRY_INT32, CLFERRY_SUM))
  call clferry_destroy(ferry)

  do i = 1, int(length)
    if (sums(i) /= 2 * i) error stop 'the result is wrong'
  end do
  print '(i0, 2a)', length, ' values are right, with clferry ', clferry_version()
end program
