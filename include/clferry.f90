! clferry for Fortran 2018. Each procedure is the C call of the same name, which clferry.h documents.
!
! Handles of OpenCL's and of clferry's are type(c_ptr). Offsets, origins and positions count from 0, and
! sizes are in bytes. A grid's first axis varies fastest, as in a Fortran array. An argument that C allows to be
! NULL is optional, apart from the handle that a call frees. Texts are Fortran's own strings. The functions
! at the end of this file make places.
!
! Compile this file with the program, or link CMake's target clferry::fortran.
!
! SPDX-License-Identifier: MIT OR Apache-2.0
module clferry
  use, intrinsic :: iso_c_binding
  implicit none
  private :: text_at, or_null

  ! scripts/declarations.py writes this from the C headers.
  integer(c_int), parameter :: CL_SUCCESS = 0
  integer(c_int), parameter :: CL_DEVICE_NOT_FOUND = -1
  integer(c_int), parameter :: CL_MEM_OBJECT_ALLOCATION_FAILURE = -4
  integer(c_int), parameter :: CL_OUT_OF_RESOURCES = -5
  integer(c_int), parameter :: CL_OUT_OF_HOST_MEMORY = -6
  integer(c_int), parameter :: CL_MEM_COPY_OVERLAP = -8
  integer(c_int), parameter :: CL_IMAGE_FORMAT_MISMATCH = -9
  integer(c_int), parameter :: CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14
  integer(c_int), parameter :: CL_INVALID_VALUE = -30
  integer(c_int), parameter :: CL_INVALID_DEVICE = -33
  integer(c_int), parameter :: CL_INVALID_CONTEXT = -34
  integer(c_int), parameter :: CL_INVALID_COMMAND_QUEUE = -36
  integer(c_int), parameter :: CL_INVALID_MEM_OBJECT = -38
  integer(c_int), parameter :: CL_INVALID_EVENT_WAIT_LIST = -57
  integer(c_int), parameter :: CL_INVALID_OPERATION = -59
  integer(c_int), parameter :: CL_INVALID_BUFFER_SIZE = -61
  integer(c_int), parameter :: CLFERRY_VERSION_MAJOR = 0
  integer(c_int), parameter :: CLFERRY_VERSION_MINOR = 2
  integer(c_int), parameter :: CLFERRY_VERSION_PATCH = 0
  integer(c_int64_t), parameter :: CLFERRY_PINNED_BUDGET = 1
  integer(c_int64_t), parameter :: CLFERRY_TIMEOUT_MS = 2
  integer(c_int64_t), parameter :: CLFERRY_ROUTE = 3
  integer(c_int64_t), parameter :: CLFERRY_COPY_THREADS = 4
  integer(c_int64_t), parameter :: CLFERRY_PEER_ROUTES = 5
  integer(c_int64_t), parameter :: CLFERRY_COMPRESS = 6
  integer(c_int64_t), parameter :: CLFERRY_ROUTE_STAGED = 1
  integer(c_int64_t), parameter :: CLFERRY_ROUTE_LOCAL = 2
  integer(c_int64_t), parameter :: CLFERRY_ROUTE_MAPPED = 3
  integer(c_int64_t), parameter :: CLFERRY_ROUTE_CUDA_PEER = 4
  integer(c_int64_t), parameter :: CLFERRY_ROUTE_AMD_PEER = 5
  integer(c_int64_t), parameter :: CLFERRY_COMPRESS_OFF = 0
  integer(c_int64_t), parameter :: CLFERRY_COMPRESS_AUTO = 1
  integer(c_int64_t), parameter :: CLFERRY_COMPRESS_ALWAYS = 2
  integer(c_int), parameter :: CLFERRY_INT32 = 1
  integer(c_int), parameter :: CLFERRY_UINT32 = 2
  integer(c_int), parameter :: CLFERRY_INT64 = 3
  integer(c_int), parameter :: CLFERRY_UINT64 = 4
  integer(c_int), parameter :: CLFERRY_FLOAT = 5
  integer(c_int), parameter :: CLFERRY_DOUBLE = 6
  integer(c_int), parameter :: CLFERRY_FLOAT16 = 7
  integer(c_int), parameter :: CLFERRY_BFLOAT16 = 8
  integer(c_int), parameter :: CLFERRY_SUM = 11
  integer(c_int), parameter :: CLFERRY_PRODUCT = 12
  integer(c_int), parameter :: CLFERRY_MIN = 13
  integer(c_int), parameter :: CLFERRY_MAX = 14
  integer(c_int), parameter :: CLFERRY_MEAN = 15
  integer(c_int), parameter :: CLFERRY_CANCELLED = -9000
  integer(c_int), parameter :: CLFERRY_ACCESS_READ = 1
  integer(c_int), parameter :: CLFERRY_ACCESS_MODIFY = 2
  integer(c_int), parameter :: CLFERRY_ACCESS_OVERWRITE = 3

  type, bind(c) :: clferry_place
    type(c_ptr) :: queue = c_null_ptr
    type(c_ptr) :: mem = c_null_ptr
    type(c_ptr) :: host = c_null_ptr
    integer(c_size_t) :: offset = 0
  end type

  type, bind(c) :: clferry_rect
    type(clferry_place) :: place
    integer(c_size_t) :: origin(3) = 0
    integer(c_size_t) :: row_pitch = 0
    integer(c_size_t) :: slice_pitch = 0
  end type

  type, bind(c) :: clferry_piece
    type(clferry_place) :: src
    type(clferry_place) :: dst
    integer(c_size_t) :: size = 0
  end type

  type, bind(c) :: clferry_box
    integer(c_int64_t) :: origin(3) = 0
    integer(c_size_t) :: size(3) = 0
  end type

  type, bind(c) :: clferry_block
    type(clferry_place) :: place
    type(clferry_box) :: stored
    type(clferry_box) :: owned
    type(clferry_box) :: wanted
  end type

  type, bind(c) :: clferry_grid
    integer(c_size_t) :: size(3) = 0
    integer(c_size_t) :: blocks(3) = 0
    integer(c_size_t) :: halo(3) = 0
    integer(c_int) :: periodic(3) = 0
    integer(c_int) :: corners = 0
  end type

  interface
    type(c_ptr) function clferry_version_c() bind(c, name='clferry_version')
      import
    end function

    type(c_ptr) function clferry_features_c() bind(c, name='clferry_features')
      import
    end function

    integer(c_int) function clferry_create(engine) bind(c)
      import
      type(c_ptr), intent(out) :: engine
    end function

    integer(c_int) function clferry_create_with(engine, options) bind(c)
      import
      type(c_ptr), intent(out) :: engine
      integer(c_int64_t), intent(in), optional :: options(*)
    end function

    subroutine clferry_destroy(engine) bind(c)
      import
      type(c_ptr), value :: engine
    end subroutine

    integer(c_int) function clferry_calibrate(engine, src_queue, dst_queue) bind(c)
      import
      type(c_ptr), value :: engine, src_queue, dst_queue
    end function

    integer(c_int) function clferry_forget_context(engine, context) bind(c)
      import
      type(c_ptr), value :: engine, context
    end function

    type(c_ptr) function clferry_last_error_c() bind(c, name='clferry_last_error')
      import
    end function

    type(c_ptr) function clferry_last_route_c() bind(c, name='clferry_last_route')
      import
    end function

    integer(c_size_t) function clferry_last_link_bytes() bind(c)
      import
    end function

    integer(c_int) function clferry_copy(engine, src_queue, src, src_offset, dst_queue, dst, &
        dst_offset, size) bind(c)
      import
      type(c_ptr), value :: engine, src_queue, src, dst_queue, dst
      integer(c_size_t), value :: src_offset, dst_offset, size
    end function

    integer(c_int) function clferry_enqueue_copy(engine, src_queue, src, src_offset, dst_queue, dst, &
        dst_offset, size, num_events, wait_list, event) bind(c)
      import
      type(c_ptr), value :: engine, src_queue, src, dst_queue, dst
      integer(c_size_t), value :: src_offset, dst_offset, size
      integer(c_int), value :: num_events
      type(c_ptr), intent(in), optional :: wait_list(*)
      type(c_ptr), intent(out), optional :: event
    end function

    integer(c_int) function clferry_finish(engine) bind(c)
      import
      type(c_ptr), value :: engine
    end function

    integer(c_int) function clferry_write(engine, src, dst_queue, dst, dst_offset, size) bind(c)
      import
      type(c_ptr), value :: engine, src, dst_queue, dst
      integer(c_size_t), value :: dst_offset, size
    end function

    integer(c_int) function clferry_read(engine, src_queue, src, src_offset, dst, size) bind(c)
      import
      type(c_ptr), value :: engine, src_queue, src, dst
      integer(c_size_t), value :: src_offset, size
    end function

    integer(c_int) function clferry_copy_rect(engine, src, dst, region) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_rect), intent(in) :: src, dst
      integer(c_size_t), intent(in) :: region(3)
    end function

    integer(c_int) function clferry_copy_batch(engine, pieces, count) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_piece), intent(in) :: pieces(*)
      integer(c_size_t), value :: count
    end function

    integer(c_int) function clferry_copy_image(engine, src_queue, src, src_origin, dst_queue, dst, &
        dst_origin, region) bind(c)
      import
      type(c_ptr), value :: engine, src_queue, src, dst_queue, dst
      integer(c_size_t), intent(in) :: src_origin(3), dst_origin(3), region(3)
    end function

    integer(c_int) function clferry_copy_image_rect(engine, src, dst, region) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_rect), intent(in) :: src, dst
      integer(c_size_t), intent(in) :: region(3)
    end function

    integer(c_int) function clferry_broadcast(engine, src, dsts, count, size) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: src, dsts(*)
      integer(c_size_t), value :: count, size
    end function

    integer(c_int) function clferry_scatter(engine, src, dsts, count, sizes) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: src, dsts(*)
      integer(c_size_t), value :: count
      integer(c_size_t), intent(in) :: sizes(*)
    end function

    integer(c_int) function clferry_gather(engine, srcs, dst, count, sizes) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: srcs(*), dst
      integer(c_size_t), value :: count
      integer(c_size_t), intent(in) :: sizes(*)
    end function

    integer(c_int) function clferry_all_gather(engine, srcs, dsts, count, sizes) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: srcs(*), dsts(*)
      integer(c_size_t), value :: count
      integer(c_size_t), intent(in) :: sizes(*)
    end function

    integer(c_int) function clferry_all_to_all(engine, srcs, dsts, count, size) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: srcs(*), dsts(*)
      integer(c_size_t), value :: count, size
    end function

    integer(c_int) function clferry_reduce(engine, srcs, dst, count, length, data_type, operation) &
        bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: srcs(*), dst
      integer(c_size_t), value :: count, length
      integer(c_int), value :: data_type, operation
    end function

    integer(c_int) function clferry_all_reduce(engine, srcs, dsts, count, length, data_type, &
        operation) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: srcs(*), dsts(*)
      integer(c_size_t), value :: count, length
      integer(c_int), value :: data_type, operation
    end function

    integer(c_int) function clferry_reduce_scatter(engine, srcs, dsts, count, lengths, data_type, &
        operation) bind(c)
      import
      type(c_ptr), value :: engine
      type(clferry_place), intent(in) :: srcs(*), dsts(*)
      integer(c_size_t), value :: count
      integer(c_size_t), intent(in) :: lengths(*)
      integer(c_int), value :: data_type, operation
    end function

    integer(c_int) function clferry_exchange_create(engine, exchange) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), intent(out) :: exchange
    end function

    integer(c_int) function clferry_exchange_add(exchange, pieces, count) bind(c)
      import
      type(c_ptr), value :: exchange
      type(clferry_piece), intent(in) :: pieces(*)
      integer(c_size_t), value :: count
    end function

    integer(c_int) function clferry_exchange_add_rect(exchange, src, dst, region) bind(c)
      import
      type(c_ptr), value :: exchange
      type(clferry_rect), intent(in) :: src, dst
      integer(c_size_t), intent(in) :: region(3)
    end function

    integer(c_int) function clferry_exchange_add_image(exchange, src, dst, region) bind(c)
      import
      type(c_ptr), value :: exchange
      type(clferry_rect), intent(in) :: src, dst
      integer(c_size_t), intent(in) :: region(3)
    end function

    integer(c_int) function clferry_exchange_add_blocks(exchange, blocks, count, cell_size, period, &
        corners) bind(c)
      import
      type(c_ptr), value :: exchange
      type(clferry_block), intent(in) :: blocks(*)
      integer(c_size_t), value :: count, cell_size
      integer(c_size_t), intent(in), optional :: period(3)
      integer(c_int), value :: corners
    end function

    integer(c_int) function clferry_grid_block(grid, block, origin, size) bind(c)
      import
      type(clferry_grid), intent(in) :: grid
      integer(c_size_t), value :: block
      integer(c_size_t), intent(out), optional :: origin(3), size(3)
    end function

    integer(c_int) function clferry_exchange_add_halos(exchange, grid, cell_size, blocks) bind(c)
      import
      type(c_ptr), value :: exchange
      type(clferry_grid), intent(in) :: grid
      integer(c_size_t), value :: cell_size
      type(clferry_place), intent(in) :: blocks(*)
    end function

    integer(c_int) function clferry_exchange_start(exchange) bind(c)
      import
      type(c_ptr), value :: exchange
    end function

    integer(c_int) function clferry_exchange_join(exchange) bind(c)
      import
      type(c_ptr), value :: exchange
    end function

    integer(c_int) function clferry_exchange_wait(exchange) bind(c)
      import
      type(c_ptr), value :: exchange
    end function

    integer(c_int) function clferry_exchange_run(exchange) bind(c)
      import
      type(c_ptr), value :: exchange
    end function

    integer(c_int) function clferry_exchange_test(exchange, ended) bind(c)
      import
      type(c_ptr), value :: exchange
      integer(c_int), intent(out) :: ended
    end function

    integer(c_int) function clferry_exchange_wait_for(exchange, milliseconds, ended) bind(c)
      import
      type(c_ptr), value :: exchange
      integer(c_int), value :: milliseconds
      integer(c_int), intent(out) :: ended
    end function

    integer(c_int) function clferry_exchange_cancel(exchange) bind(c)
      import
      type(c_ptr), value :: exchange
    end function

    integer(c_int) function clferry_exchange_report_c(exchange, route, bytes, seconds) bind(c, &
        name='clferry_exchange_report')
      import
      type(c_ptr), value :: exchange
      type(c_ptr), intent(out), optional :: route
      integer(c_size_t), intent(out), optional :: bytes
      real(c_double), intent(out), optional :: seconds
    end function

    subroutine clferry_exchange_destroy(exchange) bind(c)
      import
      type(c_ptr), value :: exchange
    end subroutine

    integer(c_int) function clferry_alloc_c(engine, queue, size, peer_queue, mem) bind(c, &
        name='clferry_alloc')
      import
      type(c_ptr), value :: engine, queue, peer_queue
      integer(c_size_t), value :: size
      type(c_ptr), intent(out) :: mem
    end function

    integer(c_int) function clferry_alloc_host(engine, queue, size, host) bind(c)
      import
      type(c_ptr), value :: engine, queue
      integer(c_size_t), value :: size
      type(c_ptr), intent(out) :: host
    end function

    integer(c_int) function clferry_free_host(engine, host) bind(c)
      import
      type(c_ptr), value :: engine, host
    end function

    integer(c_int) function clferry_replica_create(engine, size, replica) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_size_t), value :: size
      type(c_ptr), intent(out) :: replica
    end function

    integer(c_int) function clferry_replica_use(replica, queue, offset, size, access, mem) bind(c)
      import
      type(c_ptr), value :: replica, queue
      integer(c_size_t), value :: offset, size
      integer(c_int), value :: access
      type(c_ptr), intent(out) :: mem
    end function

    integer(c_int) function clferry_replica_evict(replica, queue) bind(c)
      import
      type(c_ptr), value :: replica, queue
    end function

    subroutine clferry_replica_destroy(replica) bind(c)
      import
      type(c_ptr), value :: replica
    end subroutine

    integer(c_int) function clferry_feed_create_c(engine, queue, size, ahead, fill, user_data, feed) &
        bind(c, name='clferry_feed_create')
      import
      type(c_ptr), value :: engine, queue, user_data
      integer(c_size_t), value :: size, ahead
      type(c_funptr), value :: fill
      type(c_ptr), intent(out) :: feed
    end function

    integer(c_int) function clferry_feed_next(feed, mem, size) bind(c)
      import
      type(c_ptr), value :: feed
      type(c_ptr), intent(out) :: mem
      integer(c_size_t), intent(out), optional :: size
    end function

    subroutine clferry_feed_destroy(feed) bind(c)
      import
      type(c_ptr), value :: feed
    end subroutine

    integer(c_int) function clferry_copy_cuda_c(engine, src_stream, src, dst_stream, dst, size) &
        bind(c, name='clferry_copy_cuda')
      import
      type(c_ptr), value :: engine, src_stream, src, dst_stream, dst
      integer(c_size_t), value :: size
    end function

    integer(c_int) function clferry_copy_from_cuda_c(engine, src_stream, src, dst_queue, dst, &
        dst_offset, size) bind(c, name='clferry_copy_from_cuda')
      import
      type(c_ptr), value :: engine, src_stream, src, dst_queue, dst
      integer(c_size_t), value :: dst_offset, size
    end function

    integer(c_int) function clferry_copy_to_cuda_c(engine, src_queue, src, src_offset, dst_stream, &
        dst, size) bind(c, name='clferry_copy_to_cuda')
      import
      type(c_ptr), value :: engine, src_queue, src, dst_stream, dst
      integer(c_size_t), value :: src_offset, size
    end function
  end interface
  ! The generated part ends here.

contains

  ! A byte of an OpenCL buffer, or an image.
  type(clferry_place) function clferry_buffer_place(queue, mem, offset) result(place)
    type(c_ptr), intent(in) :: queue, mem
    integer(c_size_t), intent(in), optional :: offset
    place = clferry_place(queue=queue, mem=mem)
    if (present(offset)) place%offset = offset
  end function

  ! `address` is the c_loc of a contiguous array in host memory.
  type(clferry_place) function clferry_host_place(address) result(place)
    type(c_ptr), intent(in) :: address
    place = clferry_place(host=address)
  end function

  ! `allocation` is what clSVMAlloc returned.
  type(clferry_place) function clferry_svm_place(queue, allocation) result(place)
    type(c_ptr), intent(in) :: queue, allocation
    place = clferry_place(queue=queue, mem=transfer(1_c_intptr_t, c_null_ptr), host=allocation)
  end function

  ! `address` is a device address: in OpenACC the c_loc of an array within `host_data use_device`, or of
  ! a managed array; in CUDA Fortran transfer(c_devloc(array), c_null_ptr). With no `stream` it is the
  ! default one.
  type(clferry_place) function clferry_cuda_place(address, stream) result(place)
    type(c_ptr), intent(in) :: address
    type(c_ptr), intent(in), optional :: stream
    place = clferry_place(queue=or_null(stream), mem=transfer(2_c_intptr_t, c_null_ptr), host=address)
  end function

  function clferry_version() result(text)
    character(:), allocatable :: text
    text = text_at(clferry_version_c())
  end function

  function clferry_features() result(text)
    character(:), allocatable :: text
    text = text_at(clferry_features_c())
  end function

  function clferry_last_error() result(text)
    character(:), allocatable :: text
    text = text_at(clferry_last_error_c())
  end function

  function clferry_last_route() result(text)
    character(:), allocatable :: text
    text = text_at(clferry_last_route_c())
  end function

  integer(c_int) function clferry_exchange_report(exchange, route, bytes, seconds) result(code)
    type(c_ptr), intent(in) :: exchange
    character(:), allocatable, intent(out), optional :: route
    integer(c_size_t), intent(out), optional :: bytes
    real(c_double), intent(out), optional :: seconds
    type(c_ptr) :: start
    code = clferry_exchange_report_c(exchange, start, bytes, seconds)
    if (present(route)) route = ''
    if (present(route) .and. code == CL_SUCCESS) route = text_at(start)
  end function

  integer(c_int) function clferry_alloc(engine, queue, size, peer_queue, mem) result(code)
    type(c_ptr), intent(in) :: engine, queue
    integer(c_size_t), intent(in) :: size
    type(c_ptr), intent(in), optional :: peer_queue
    type(c_ptr), intent(out) :: mem
    code = clferry_alloc_c(engine, queue, size, or_null(peer_queue), mem)
  end function

  integer(c_int) function clferry_feed_create(engine, queue, size, ahead, fill, user_data, feed) result(code)
    type(c_ptr), intent(in) :: engine, queue
    integer(c_size_t), intent(in) :: size, ahead
    type(c_funptr), value :: fill
    type(c_ptr), intent(in), optional :: user_data
    type(c_ptr), intent(out) :: feed
    code = clferry_feed_create_c(engine, queue, size, ahead, fill, or_null(user_data), feed)
  end function

  integer(c_int) function clferry_copy_cuda(engine, src_stream, src, dst_stream, dst, size) result(code)
    type(c_ptr), intent(in) :: engine, src, dst
    type(c_ptr), intent(in), optional :: src_stream, dst_stream
    integer(c_size_t), intent(in) :: size
    code = clferry_copy_cuda_c(engine, or_null(src_stream), src, or_null(dst_stream), dst, size)
  end function

  integer(c_int) function clferry_copy_from_cuda(engine, src_stream, src, dst_queue, dst, dst_offset, size) result(code)
    type(c_ptr), intent(in) :: engine, src, dst_queue, dst
    type(c_ptr), intent(in), optional :: src_stream
    integer(c_size_t), intent(in) :: dst_offset, size
    code = clferry_copy_from_cuda_c(engine, or_null(src_stream), src, dst_queue, dst, dst_offset, size)
  end function

  integer(c_int) function clferry_copy_to_cuda(engine, src_queue, src, src_offset, dst_stream, dst, size) result(code)
    type(c_ptr), intent(in) :: engine, src_queue, src, dst
    type(c_ptr), intent(in), optional :: dst_stream
    integer(c_size_t), intent(in) :: src_offset, size
    code = clferry_copy_to_cuda_c(engine, src_queue, src, src_offset, or_null(dst_stream), dst, size)
  end function

  type(c_ptr) function or_null(handle)
    type(c_ptr), intent(in), optional :: handle
    or_null = c_null_ptr
    if (present(handle)) or_null = handle
  end function

  function text_at(start) result(text)
    type(c_ptr), intent(in) :: start
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    interface
      integer(c_size_t) function strlen(string) bind(c)
        import
        type(c_ptr), value :: string
      end function
    end interface
    call c_f_pointer(start, letters, [strlen(start)])
    text = transfer(letters, repeat(' ', size(letters)))
  end function
end module
