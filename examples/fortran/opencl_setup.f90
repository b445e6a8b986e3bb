! The few OpenCL calls that the Fortran examples need. A real program has its own binding.
module opencl_setup
  use, intrinsic :: iso_c_binding
  use clferry, only: CL_SUCCESS, clferry_last_error
  implicit none
  private
  public :: open_queue, build_kernel, launch, check

  interface
    integer(c_int) function clGetPlatformIDs(room, platforms, count) bind(c, name='clGetPlatformIDs')
      import
      integer(c_int), value :: room
      type(c_ptr), intent(out) :: platforms(*)
      integer(c_int), intent(out) :: count
    end function

    integer(c_int) function clGetDeviceIDs(platform, kinds, room, devices, count) bind(c, name='clGetDeviceIDs')
      import
      type(c_ptr), value :: platform
      integer(c_int64_t), value :: kinds
      integer(c_int), value :: room
      type(c_ptr), intent(out) :: devices(*)
      integer(c_int), intent(out) :: count
    end function

    type(c_ptr) function clCreateContext(properties, count, device, notify, data, code) bind(c, name='clCreateContext')
      import
      type(c_ptr), value :: properties, notify, data
      integer(c_int), value :: count
      type(c_ptr), intent(in) :: device
      integer(c_int), intent(out) :: code
    end function

    type(c_ptr) function clCreateCommandQueue(context, device, properties, code) bind(c, name='clCreateCommandQueue')
      import
      type(c_ptr), value :: context, device
      integer(c_int64_t), value :: properties
      integer(c_int), intent(out) :: code
    end function

    type(c_ptr) function clCreateProgramWithSource(context, count, source, length, code) bind(c, name='clCreateProgramWithSource')
      import
      type(c_ptr), value :: context
      integer(c_int), value :: count
      type(c_ptr), intent(in) :: source
      integer(c_size_t), intent(in) :: length
      integer(c_int), intent(out) :: code
    end function

    integer(c_int) function clBuildProgram(program, count, devices, options, notify, data) bind(c, name='clBuildProgram')
      import
      type(c_ptr), value :: program, devices, options, notify, data
      integer(c_int), value :: count
    end function

    integer(c_int) function clCreateKernelsInProgram(program, room, kernel, count) bind(c, name='clCreateKernelsInProgram')
      import
      type(c_ptr), value :: program, count
      integer(c_int), value :: room
      type(c_ptr), intent(out) :: kernel
    end function

    integer(c_int) function clSetKernelArg(kernel, index, size, buffer) bind(c, name='clSetKernelArg')
      import
      type(c_ptr), value :: kernel
      integer(c_int), value :: index
      integer(c_size_t), value :: size
      type(c_ptr), intent(in) :: buffer
    end function

    integer(c_int) function clEnqueueNDRangeKernel(queue, kernel, axes, offset, range, group, count, wait_list, event) &
        bind(c, name='clEnqueueNDRangeKernel')
      import
      type(c_ptr), value :: queue, kernel, offset, group, wait_list, event
      integer(c_int), value :: axes, count
      integer(c_size_t), intent(in) :: range(*)
    end function
  end interface

  ! That of the queue which was opened last.
  type(c_ptr) :: context

contains

  subroutine check(code)
    integer(c_int), intent(in) :: code
    if (code /= CL_SUCCESS) then
      print '(a, i0, 2a)', 'a call gave ', code, '. ', clferry_last_error()
      error stop
    end if
  end subroutine

  ! A queue in a new context, on the device whose index is the program's argument at `position`, or
  ! else on the first device.
  type(c_ptr) function open_queue(position) result(queue)
    integer, intent(in) :: position
    integer(c_int64_t), parameter :: every_kind = 4294967295_c_int64_t
    type(c_ptr) :: platforms(16), devices(64)
    integer(c_int) :: platform_count, count, code
    integer :: i, left
    character(16) :: argument

    left = 0
    call get_command_argument(position, argument)
    if (argument /= '') read (argument, *) left
    call check(clGetPlatformIDs(size(platforms), platforms, platform_count))
    do i = 1, min(platform_count, size(platforms))
      if (clGetDeviceIDs(platforms(i), every_kind, size(devices), devices, count) /= 0) cycle
      if (left >= 0 .and. left < min(count, size(devices))) then
        context = clCreateContext(c_null_ptr, 1, devices(left + 1), c_null_ptr, c_null_ptr, code)
        call check(code)
        queue = clCreateCommandQueue(context, devices(left + 1), 0_c_int64_t, code)
        call check(code)
        return
      end if
      left = left - count
    end do
    error stop 'an argument is no index that `clferry devices` lists'
  end function

  ! `source` has one kernel.
  type(c_ptr) function build_kernel(source) result(kernel)
    character(*, c_char), intent(in), target :: source
    type(c_ptr) :: program
    integer(c_int) :: code
    program = clCreateProgramWithSource(context, 1, c_loc(source), len(source, c_size_t), code)
    call check(clBuildProgram(program, 0, c_null_ptr, c_null_ptr, c_null_ptr, c_null_ptr))
    call check(clCreateKernelsInProgram(program, 1, kernel, c_null_ptr))
  end function

  subroutine launch(queue, kernel, buffers, range)
    type(c_ptr), intent(in) :: queue, kernel, buffers(:)
    integer(c_size_t), intent(in) :: range(:)
    integer :: i
    do i = 1, size(buffers)
      call check(clSetKernelArg(kernel, i - 1, c_sizeof(kernel), buffers(i)))
    end do
    call check(clEnqueueNDRangeKernel(queue, kernel, size(range), c_null_ptr, range, c_null_ptr, 0, c_null_ptr, c_null_ptr))
  end subroutine
end module
