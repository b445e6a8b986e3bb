/* clferry: copies between OpenCL buffers of any contexts and vendors, at the speed of the link.
 *
 * Build with `pkg-config --cflags --libs clferry`.
 *
 * All calls are thread-safe. A call that returns cl_int gives CL_SUCCESS or an OpenCL error code,
 * and clferry_last_error() then has the reason in words. Bad arguments get the code that
 * clEnqueueCopyBuffer would give, and nothing is written. Handles must be NULL or valid.
 * A driver's error keeps its code. A timeout gives CL_OUT_OF_RESOURCES.
 * Offsets and sizes are in bytes. Warnings go to stderr.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef CLFERRY_H
#define CLFERRY_H

#include <stddef.h>

#ifdef __APPLE__
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The engine ---- */

/* Holds the pinned pool and the threads. One serves a whole program. */
typedef struct clferry_engine clferry_engine;

/* Makes an engine with the default options. On failure *engine is NULL. */
cl_int clferry_create(clferry_engine **engine);

/* The most pinned memory for staging: 128 MiB unless set, and at least 8 KiB. */
#define CLFERRY_PINNED_BUDGET 1
/* How long a device may leave a command unanswered: 60000 unless set; 0 is for ever. It does not
 * apply to allocating, or while a driver has the caller's host memory, as in short or pinned reads
 * and writes: a command cannot be recalled. */
#define CLFERRY_TIMEOUT_MS 2
/* Forces one of the routes below. A copy that it cannot serve gives CL_INVALID_OPERATION. */
#define CLFERRY_ROUTE 3
/* How many threads share a copy in host memory: one per core, up to 12, unless set. */
#define CLFERRY_COPY_THREADS 4
/* 0 turns peer routes off, with their probes; 1 is the default. */
#define CLFERRY_PEER_ROUTES 5

#define CLFERRY_ROUTE_STAGED 1
#define CLFERRY_ROUTE_LOCAL 2
#define CLFERRY_ROUTE_MAPPED 3
#define CLFERRY_ROUTE_CUDA_PEER 4
#define CLFERRY_ROUTE_AMD_PEER 5

/* As clferry_create. `options` is NULL, or pairs of key and value that end with a key of 0:
 *
 *     const cl_ulong options[] = {CLFERRY_PINNED_BUDGET, 32 << 20, 0};
 */
cl_int clferry_create_with(clferry_engine **engine, const cl_ulong *options);

/* Waits for the engine's transfers and frees it. No other call may be using it. NULL is allowed. */
void clferry_destroy(clferry_engine *engine);

/* Measures copies from one queue's device to the other's, in under a second, and plans with the
 * results from then on. Optional. */
cl_int clferry_calibrate(clferry_engine *engine,
    cl_command_queue src_queue, cl_command_queue dst_queue);

/* Drops what the engine holds of a context; copies in flight keep it until they end. Without this
 * call a context is let go once eight others have been used after it. */
cl_int clferry_forget_context(clferry_engine *engine, cl_context context);

/* Why this thread's last failed call failed; "" if none has. Valid until another fails. */
const char *clferry_last_error(void);

/* The route of this thread's last transfer, such as "staged"; "" if there was none. For an
 * enqueued copy it is the planned route, which a peer route's probe may still refuse. */
const char *clferry_last_route(void);

/* ---- Copies ----
 *
 * A copy acts as if it stood in both queues, in order or not: it starts after the earlier work in
 * either, and later work in either sees its result. Each buffer belongs to its queue's context, and
 * may be a sub-buffer or have any access flags. Size 0 succeeds. After a failure the source is
 * unchanged and the destination range is unspecified.
 */

/* Returns when the bytes have arrived. */
cl_int clferry_copy(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, size_t src_offset,
    cl_command_queue dst_queue, cl_mem dst, size_t dst_offset, size_t size);

/* Returns at once if both devices are NVIDIA's or PoCL's CPU; on other drivers it blocks. With 16
 * copies pending in an NVIDIA queue it waits for one to end, unless none has for a second.
 *
 * The copy also waits for `wait_list`, whose events may be of any contexts. `event`, unless NULL,
 * gets an event of the destination's context, which the caller releases; a call that fails leaves it
 * as it was. Buffers, queues and events may be released right after the call.
 *
 * The event and both queues always complete normally, since a failed event can ruin a context. A
 * failure is printed once, and returned by clferry_finish or by the next call that would transfer
 * something, on any thread, whichever comes first. That call then transfers nothing.
 *
 * At exit, copies that have not ended get two seconds, and are then cancelled. */
cl_int clferry_enqueue_copy(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, size_t src_offset,
    cl_command_queue dst_queue, cl_mem dst, size_t dst_offset, size_t size,
    cl_uint num_events, const cl_event *wait_list, cl_event *event);

/* Waits for the copies enqueued so far, and returns the first failure not yet returned. */
cl_int clferry_finish(clferry_engine *engine);

/* ---- Host memory, rectangles, batches and broadcasts ----
 *
 * These start after the earlier work in every queue that they name, and return when the bytes have
 * arrived. Host memory may be of any kind; pageable memory goes through the pinned pool.
 */

cl_int clferry_write(clferry_engine *engine, const void *src,
    cl_command_queue dst_queue, cl_mem dst, size_t dst_offset, size_t size);

cl_int clferry_read(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, size_t src_offset, void *dst, size_t size);

/* An offset into `mem` of `queue`'s context or, if `host` is set and `mem` is NULL, into `host`.
 * With `host`, `queue` may be NULL. */
typedef struct clferry_place {
    cl_command_queue queue;
    cl_mem mem;
    void *host;
    size_t offset;
} clferry_place;

/* As in clEnqueueCopyBufferRect: `origin` is in bytes, rows and slices; a pitch of 0 means tight. */
typedef struct clferry_rect {
    clferry_place place;
    size_t origin[3];
    size_t row_pitch;
    size_t slice_pitch;
} clferry_rect;

/* `region` is three numbers: bytes in a row, rows, and slices. The gaps stay untouched. */
cl_int clferry_copy_rect(clferry_engine *engine,
    const clferry_rect *src, const clferry_rect *dst, const size_t *region);

/* At least one end is a buffer. */
typedef struct clferry_piece {
    clferry_place src;
    clferry_place dst;
    size_t size;
} clferry_piece;

/* Moves up to 16,777,216 pieces as one transfer. A destination that overlaps another, or a source,
 * gives CL_MEM_COPY_OVERLAP. */
cl_int clferry_copy_batch(clferry_engine *engine, const clferry_piece *pieces, size_t count);

/* Copies `size` bytes to each of `count` places. Where it stages, the source is read only once. */
cl_int clferry_broadcast(clferry_engine *engine,
    const clferry_place *src, const clferry_place *dsts, size_t count, size_t size);

/* ---- Memory ---- */

/* Makes a zeroed read-write buffer in the queue's context that takes the fastest routes. Release it
 * with clReleaseMemObject, after its sub-buffers and the work on it. It may outlive the engine.
 *
 * `peer_queue` may be NULL. If `queue` is on a CPU, the buffer is pinned for the peer's device.
 * On NVIDIA, in a build with the feature `cuda`, peer copies reach it with no window. */
cl_int clferry_alloc(clferry_engine *engine,
    cl_command_queue queue, size_t size, cl_command_queue peer_queue, cl_mem *mem);

/* Makes zeroed host memory that clferry_read and clferry_write move in one hop. It is pinned for
 * the queue's device and for the others that the engine has in use, and is freed with the engine. */
cl_int clferry_alloc_host(clferry_engine *engine, cl_command_queue queue, size_t size, void **host);

/* Frees it sooner. NULL is allowed. */
cl_int clferry_free_host(clferry_engine *engine, void *host);

/* ---- CUDA pointers: only in a library built with the feature `cuda` ----
 *
 * An address is a CUdeviceptr, or any pointer cast to one: device, managed, pinned or pageable
 * memory. A stream is a CUstream or cudaStream_t; NULL is the default stream, of the current context
 * and of the memory's. Each copy starts after the earlier work in its streams and queue, returns when
 * the bytes have arrived, and never times out. NVIDIA's OpenCL driver is not needed.
 */

cl_int clferry_copy_cuda(clferry_engine *engine,
    void *src_stream, cl_ulong src, void *dst_stream, cl_ulong dst, size_t size);

cl_int clferry_copy_from_cuda(clferry_engine *engine, void *src_stream, cl_ulong src,
    cl_command_queue dst_queue, cl_mem dst, size_t dst_offset, size_t size);

cl_int clferry_copy_to_cuda(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, size_t src_offset,
    void *dst_stream, cl_ulong dst, size_t size);

#ifdef __cplusplus
}
#endif

#endif /* CLFERRY_H */
