/* clferry: copies between OpenCL buffers of any contexts and vendors, at the speed of the link.
 *
 * Build with `pkg-config --cflags --libs clferry`, or with CMake's `find_package(clferry)`.
 *
 * All calls are thread-safe. A call that returns cl_int gives CL_SUCCESS or an OpenCL error code,
 * and clferry_last_error() then has the reason in words. Bad arguments get the code that
 * clEnqueueCopyBuffer would give, and nothing is written. Handles must be NULL or valid.
 * A driver's error keeps its code. A timeout gives CL_OUT_OF_RESOURCES.
 * Offsets and sizes are in bytes. Warnings go to stderr.
 *
 * Unlike OpenCL's own calls, all calls ignore a buffer's CL_MEM_HOST_* flags: clferry_read and
 * clferry_write work on a buffer that is closed to the host.
 *
 * Once an engine has been made, the library stays loaded after dlclose, and a forked child cannot
 * use it: calls there give CL_INVALID_OPERATION, and clferry_destroy and exit return at once.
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

/* ---- The version ---- */

#define CLFERRY_VERSION "0.2.0"
#define CLFERRY_VERSION_MAJOR 0
#define CLFERRY_VERSION_MINOR 2
#define CLFERRY_VERSION_PATCH 0

/* The CLFERRY_VERSION of the library that was loaded. */
const char *clferry_version(void);

/* The features that it was built with, with commas between them, such as "cuda"; "" if none. */
const char *clferry_features(void);

/* ---- The engine ---- */

/* Holds the pinned pool and the threads. One serves a whole program. */
typedef struct clferry_engine clferry_engine;

/* Makes an engine with the default options. On failure *engine is NULL. */
cl_int clferry_create(clferry_engine **engine);

/* The most pinned memory for staging: 128 MiB unless set, and at least 8 KiB. */
#define CLFERRY_PINNED_BUDGET 1
/* How long a device may leave a command unanswered: 60000 unless set; 0 is for ever. It does not
 * apply to allocating, or while a driver has the caller's host memory, as in short or pinned reads
 * and writes: a command cannot be recalled. Nor does it apply to an exchange's commands in the app's
 * queues or, unless it is set below 60000, to a clferry_copy of up to 512 KiB. */
#define CLFERRY_TIMEOUT_MS 2
/* Forces one of the routes below. A copy that it cannot serve gives CL_INVALID_OPERATION. */
#define CLFERRY_ROUTE 3
/* How many threads share a copy in host memory: one per core, up to 12, unless set. */
#define CLFERRY_COPY_THREADS 4
/* 0 turns peer routes off, with their probes; 1 is the default. */
#define CLFERRY_PEER_ROUTES 5
/* When staged copies and messages are compressed on the device: one of the three values below. It
 * wins over the environment variable of the same name. A sample tells the size of the elements. */
#define CLFERRY_COMPRESS 6

#define CLFERRY_ROUTE_STAGED 1
#define CLFERRY_ROUTE_LOCAL 2
#define CLFERRY_ROUTE_MAPPED 3
#define CLFERRY_ROUTE_CUDA_PEER 4
#define CLFERRY_ROUTE_AMD_PEER 5

#define CLFERRY_COMPRESS_OFF 0
#define CLFERRY_COMPRESS_AUTO 1
#define CLFERRY_COMPRESS_ALWAYS 2

/* As clferry_create. `options` is NULL, or pairs of key and value that end with a key of 0:
 *
 *     const cl_ulong options[] = {CLFERRY_PINNED_BUDGET, 32 << 20, 0};
 */
cl_int clferry_create_with(clferry_engine **engine, const cl_ulong options[]);

/* Waits for the engine's transfers and frees it. No other call may be using it. NULL is allowed. */
void clferry_destroy(clferry_engine *engine);

/* Measures copies from one queue's device to the other's, in under a second, and plans with the
 * results from then on. Optional. */
cl_int clferry_calibrate(clferry_engine *engine,
    cl_command_queue src_queue, cl_command_queue dst_queue);

/* Drops what the engine holds of a context; copies in flight keep it until they end. Without this
 * call the engine keeps the contexts that it used last: eight, or two for each device if that is more. */
cl_int clferry_forget_context(clferry_engine *engine, cl_context context);

/* Why this thread's last failed call failed; "" if none has. Valid until another fails. */
const char *clferry_last_error(void);

/* The route of this thread's last transfer, such as "staged"; "" if there was none. For an
 * enqueued copy it is the planned route, which a peer route's probe may still refuse. */
const char *clferry_last_route(void);

/* The bytes that its route carried, which are fewer than it moved if they were compressed. For an
 * enqueued copy it is the plain size. */
size_t clferry_last_link_bytes(void);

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

/* Returns at once if both devices are NVIDIA's or PoCL's CPU; on other drivers it blocks. So it does in
 * a context of several devices while an exchange on one of its queues is started and has not ended. With 16
 * copies pending in an NVIDIA queue it waits for one to end, unless none has for a second.
 *
 * Copies in the same queues run one after another, so use an exchange for several at a step. A later
 * clferry call on the same bytes waits for the copy, in any queue. A copy of up to 1 MiB between idle
 * queues is made before the call returns, unless that takes over half a millisecond.
 *
 * The copy also waits for `wait_list`, whose events may be of any contexts. `event`, unless NULL,
 * gets an event of the destination's context, which the caller releases; a call that fails leaves it
 * as it was. Buffers, queues and events may be released right after the call. The event is a
 * barrier's or a marker's, so its profiling times do not time the copy.
 *
 * The event and both queues always complete normally, since a failed event can ruin a context. A
 * failure is printed once, and returned by clferry_finish or by the next call that would transfer
 * something, on any thread, whichever comes first. That call then transfers nothing.
 *
 * At exit, copies that have not ended get two seconds, and are then cancelled. */
cl_int clferry_enqueue_copy(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, size_t src_offset,
    cl_command_queue dst_queue, cl_mem dst, size_t dst_offset, size_t size,
    cl_uint num_events, const cl_event wait_list[], cl_event *event);

/* Waits for the copies enqueued so far, and returns the first failure not yet returned. */
cl_int clferry_finish(clferry_engine *engine);

/* ---- Host memory, rectangles and batches ----
 *
 * These start after the earlier work in every queue that they name, and return when the bytes have
 * arrived. Host memory may be of any kind; pageable memory goes through the pinned pool.
 */

cl_int clferry_write(clferry_engine *engine, const void *src,
    cl_command_queue dst_queue, cl_mem dst, size_t dst_offset, size_t size);

cl_int clferry_read(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, size_t src_offset, void *dst, size_t size);

/* An offset into `mem` of `queue`'s context or, if `host` is set and `mem` is NULL, into `host`.
 * With `host`, `queue` may be NULL. `mem` may also be one of the two values below. */
typedef struct clferry_place {
    cl_command_queue queue;
    cl_mem mem;
    void *host;
    size_t offset;
} clferry_place;

/* `host` is a pointer that clSVMAlloc returned in `queue`'s context; reach later bytes by `offset`.
 * Only the device touches the memory, so it must not be mapped. */
#define CLFERRY_SVM ((cl_mem)1)
/* `host` is a CUDA or OpenACC pointer, and `queue` is its stream; see "CUDA pointers" below. */
#define CLFERRY_CUDA ((cl_mem)2)

/* As in clEnqueueCopyBufferRect: `origin` is in bytes, rows and slices; a pitch of 0 means tight. */
typedef struct clferry_rect {
    clferry_place place;
    size_t origin[3];
    size_t row_pitch;
    size_t slice_pitch;
} clferry_rect;

/* `region` is three numbers: bytes in a row, rows, and slices. The gaps stay untouched.
 *
 * It accepts two cases that clEnqueueCopyBufferRect refuses: a slice pitch that is no multiple of
 * the row pitch, and a copy within one buffer whose two ends have different pitches. */
cl_int clferry_copy_rect(clferry_engine *engine,
    const clferry_rect *src, const clferry_rect *dst, const size_t region[3]);

/* At least one end is no plain host memory. */
typedef struct clferry_piece {
    clferry_place src;
    clferry_place dst;
    size_t size;
} clferry_piece;

/* Moves up to 16,777,216 pieces as one transfer. A destination that overlaps another, or a source,
 * gives CL_MEM_COPY_OVERLAP. */
cl_int clferry_copy_batch(clferry_engine *engine, const clferry_piece pieces[], size_t count);

/* ---- Images ----
 *
 * Images of every type and format are copied bit for bit. Origins and regions count pixels, as in
 * clEnqueueCopyImage, and bad arguments get that call's codes. These calls follow their queues and
 * return when the pixels have arrived. The calls for buffers refuse an image.
 */

/* Between two images of the same format, in any contexts. */
cl_int clferry_copy_image(clferry_engine *engine,
    cl_command_queue src_queue, cl_mem src, const size_t src_origin[3],
    cl_command_queue dst_queue, cl_mem dst, const size_t dst_origin[3], const size_t region[3]);

/* Between an image and any place, such as a buffer or host memory. At an end whose `mem` is an image,
 * `origin` is in pixels, and the offset and the pitches are 0. The other end is as for
 * clferry_copy_rect, with its origin and pitches in bytes. The layers of a 1D array are its rows. */
cl_int clferry_copy_image_rect(clferry_engine *engine,
    const clferry_rect *src, const clferry_rect *dst, const size_t region[3]);

/* ---- Collectives ----
 *
 * `srcs`, `dsts`, `sizes` and `lengths` have one entry for each of `count` ranks. A collective starts
 * after the earlier work in every queue that it names, and returns when it has ended. A destination
 * may be the very source that it is filled from; any other overlap gives CL_MEM_COPY_OVERLAP.
 */

/* Copies `size` bytes to each destination. Where it stages, the source is read only once. */
cl_int clferry_broadcast(clferry_engine *engine,
    const clferry_place *src, const clferry_place dsts[], size_t count, size_t size);

/* Cuts the source into consecutive parts of `sizes` bytes, and gives each rank its own. */
cl_int clferry_scatter(clferry_engine *engine,
    const clferry_place *src, const clferry_place dsts[], size_t count, const size_t sizes[]);

/* Joins sources of `sizes` bytes, one after the other, in the destination. */
cl_int clferry_gather(clferry_engine *engine,
    const clferry_place srcs[], const clferry_place *dst, size_t count, const size_t sizes[]);

/* Joins them in each destination. */
cl_int clferry_all_gather(clferry_engine *engine,
    const clferry_place srcs[], const clferry_place dsts[], size_t count, const size_t sizes[]);

/* Each place has `count` parts of `size` bytes. Part j of source i becomes part i of destination j. */
cl_int clferry_all_to_all(clferry_engine *engine,
    const clferry_place srcs[], const clferry_place dsts[], size_t count, size_t size);

/* The values of `data_type`. CLFERRY_DOUBLE needs a device with double precision. */
#define CLFERRY_INT32 1
#define CLFERRY_UINT32 2
#define CLFERRY_INT64 3
#define CLFERRY_UINT64 4
#define CLFERRY_FLOAT 5
#define CLFERRY_DOUBLE 6
/* These two are combined in single precision, and rounded once, to the nearest even value. */
#define CLFERRY_FLOAT16 7
#define CLFERRY_BFLOAT16 8

/* The values of `operation`. Integers wrap around, and in a minimum or maximum a NaN loses to any number. */
#define CLFERRY_SUM 11
#define CLFERRY_PRODUCT 12
#define CLFERRY_MIN 13
#define CLFERRY_MAX 14
/* The sum, divided by the number of ranks. It refuses integers. */
#define CLFERRY_MEAN 15

/* Combines sources of `length` elements, element by element and from the first rank to the last, so a
 * rerun gives the same bits. A device computes the result, or the host if no place is on one. The
 * destination may be host memory, as a dot product would want. */
cl_int clferry_reduce(clferry_engine *engine, const clferry_place srcs[], const clferry_place *dst,
    size_t count, size_t length, cl_uint data_type, cl_uint operation);

/* The same, with the same bits in each destination. */
cl_int clferry_all_reduce(clferry_engine *engine, const clferry_place srcs[], const clferry_place dsts[],
    size_t count, size_t length, cl_uint data_type, cl_uint operation);

/* The same, with the result cut into consecutive parts of `lengths` elements, one for each rank. */
cl_int clferry_reduce_scatter(clferry_engine *engine, const clferry_place srcs[], const clferry_place dsts[],
    size_t count, const size_t lengths[], cl_uint data_type, cl_uint operation);

/* ---- Exchanges ----
 *
 * An exchange is a set of moves that is described once and made at every step, such as the halos of
 * a stencil code. Its first run plans the moves, and each takes its best route. Every source is read
 * before it is overwritten, so two buffers can swap their contents.
 *
 * It retains the queues and buffers that it names. Host memory and CUDA streams must last until the
 * exchange is destroyed, since it pins pageable memory where it lies from its second run on. Its failures
 * come from its own calls alone, and it returns no other transfer's.
 */

typedef struct clferry_exchange clferry_exchange;

/* Makes an exchange with no moves. On failure *exchange is NULL. */
cl_int clferry_exchange_create(clferry_engine *engine, clferry_exchange **exchange);

/* Adds moves, up to 16,777,216 in all. Both ends of one may be host memory. A range that is out of
 * bounds gives CL_INVALID_VALUE, and a call that fails adds nothing. Moves can be added between runs. */
cl_int clferry_exchange_add(clferry_exchange *exchange, const clferry_piece pieces[], size_t count);

/* Adds the move of a rectangle, with the arguments of clferry_copy_rect. */
cl_int clferry_exchange_add_rect(clferry_exchange *exchange,
    const clferry_rect *src, const clferry_rect *dst, const size_t region[3]);

/* Adds a move of pixels, with the arguments of clferry_copy_image_rect. Both ends may be images. */
cl_int clferry_exchange_add_image(clferry_exchange *exchange,
    const clferry_rect *src, const clferry_rect *dst, const size_t region[3]);

/* Cells of a grid, in global coordinates. It is empty if a size is 0, so an unused axis has size 1. */
typedef struct clferry_box {
    cl_long origin[3];
    size_t size[3];
} clferry_box;

typedef struct clferry_block {
    clferry_place place;
    clferry_box stored; /* the cells in memory, first axis fastest, with ghost cells and padding */
    clferry_box owned;  /* the cells of which this block is the source; may be empty */
    clferry_box wanted; /* the cells to fill, apart from its own; may be empty */
} clferry_block;

/* Adds the moves that fill each wanted cell from the block that owns it. A cell that no block owns is left
 * alone. That describes the halos of any decomposition, and a transpose is blocks that only own with blocks
 * that only want. `cell_size` is in bytes.
 *
 * `period` is NULL or three numbers; along an axis with one above 0, coordinates wrap around, as often as
 * needed. Without `corners`, a block that owns cells gets only those outside `owned` along exactly one axis.
 * A cell with two owners, or an owned or wanted cell outside `stored`, gives CL_INVALID_VALUE. */
cl_int clferry_exchange_add_blocks(clferry_exchange *exchange, const clferry_block blocks[], size_t count,
    size_t cell_size, const size_t period[3], cl_bool corners);

/* A short way to make blocks: a grid that is cut evenly, usually once for each device. Each block's buffer holds its
 * own cells with `halo` ghost cells on both sides. The first axis varies fastest, both among the cells
 * and in the numbering of the blocks. The fields that an initialiser leaves out mean "none":
 *
 *     const clferry_grid grid = {.size = {1024, 768}, .blocks = {2, 2}, .halo = {1, 1}};
 */
typedef struct clferry_grid {
    size_t size[3];      /* the cells of the whole grid, without halos */
    size_t blocks[3];    /* where an axis does not divide evenly, its first blocks get one cell more */
    size_t halo[3];      /* at most the size of the thinnest block */
    cl_bool periodic[3]; /* if false, the halo at the grid's outer boundary is left as it is */
    cl_bool corners;     /* whether edges and corners are filled too, and not only faces */
} clferry_grid;

/* Gives where a block's own cells start in the grid, and how many there are. `origin` and `size` are
 * each NULL or three numbers. Along each axis, the block's buffer holds size + 2 * halo cells. */
cl_int clferry_grid_block(const clferry_grid *grid, size_t block, size_t origin[3], size_t size[3]);

/* Adds the moves that fill the halos of one field. `blocks` has the field's place for each block of
 * the grid, and `cell_size` is in bytes. Call it once for each field. */
cl_int clferry_exchange_add_halos(clferry_exchange *exchange,
    const clferry_grid *grid, size_t cell_size, const clferry_place blocks[]);

/* Returns at once on every driver. Each end is read or written after the earlier work in the exchange's
 * queues of that end's context, in the background. Destinations that overlap give CL_MEM_COPY_OVERLAP,
 * and nothing is written. A later clferry call on the same bytes waits for the run.
 *
 * Until the join or the wait returns, commands in those queues may use the other bytes of the same
 * buffers, and may read the sources. They must not wait for anything that the app does afterwards, since
 * the moves may run behind them. Adding or starting meanwhile gives CL_INVALID_OPERATION. */
cl_int clferry_exchange_start(clferry_exchange *exchange);

/* Ends a run in the app's queues, in place of the wait. When it returns, all later commands in the queues
 * and streams that the exchange names see the result and may overwrite the sources, and host ends are the
 * app's again. The last writes may still be queued, and the exchange can be started again at once.
 * A failure of those writes comes from a later call on it: at the latest the next wait, or the next run's join.
 *
 * If CLFERRY_ROUTE_STAGED is forced, two queues of one context count as two contexts, here and in the start. */
cl_int clferry_exchange_join(clferry_exchange *exchange);

/* Returns when the latest run has ended, its queued writes too, with its result. After a failure the
 * destinations are unspecified, and the exchange can be started again. */
cl_int clferry_exchange_wait(clferry_exchange *exchange);

/* Starts, then waits. */
cl_int clferry_exchange_run(clferry_exchange *exchange);

/* Sets *ended to whether the run has ended, without waiting for it. If so, this counts as the wait. */
cl_int clferry_exchange_test(clferry_exchange *exchange, cl_bool *ended);

/* The same, after waiting for at most this long. */
cl_int clferry_exchange_wait_for(clferry_exchange *exchange, cl_uint milliseconds, cl_bool *ended);

/* What the wait gives for a run that a cancel has stopped. */
#define CLFERRY_CANCELLED (-9000)

/* Asks the run to stop, and returns at once. It must still be waited for, and may yet succeed. A join or
 * a run in another thread goes on until the earlier work in the queues has ended, and so does the wait
 * for commands that stand behind a CUDA stream. */
cl_int clferry_exchange_cancel(clferry_exchange *exchange);

/* Describes the latest run, after its wait: the route that carried the most bytes between devices,
 * the bytes of all moves, and the time that they took once they could begin. Each result may be NULL.
 * If the run failed, this gives its error. */
cl_int clferry_exchange_report(clferry_exchange *exchange,
    const char **route, size_t *bytes, double *seconds);

/* Waits for a run that has been started, and frees the exchange. NULL is allowed. */
void clferry_exchange_destroy(clferry_exchange *exchange);

/* ---- Memory ---- */

/* Makes a zeroed read-write buffer in the queue's context that takes the fastest routes. Release it
 * with clReleaseMemObject, after its sub-buffers and the work on it. It may outlive the engine.
 *
 * `peer_queue` may be NULL. If `queue` is on a CPU, the buffer is pinned for the peer's device.
 * On NVIDIA, in a build with the feature `cuda`, peer copies reach it where it lies. */
cl_int clferry_alloc(clferry_engine *engine,
    cl_command_queue queue, size_t size, cl_command_queue peer_queue, cl_mem *mem);

/* Makes zeroed host memory that clferry_read and clferry_write move in one hop. It is pinned for
 * the queue's device and for the others that the engine has in use, and is freed with the engine. */
cl_int clferry_alloc_host(clferry_engine *engine, cl_command_queue queue, size_t size, void **host);

/* Frees it sooner. NULL is allowed. */
cl_int clferry_free_host(clferry_engine *engine, void *host);

/* ---- Replicas ----
 *
 * A replica is one zeroed array with a copy in each context that uses it. Only stale bytes are moved.
 */

typedef struct clferry_replica clferry_replica;

cl_int clferry_replica_create(clferry_engine *engine, size_t size, clferry_replica **replica);

/* The values of `access`. After the last two, the range is stale in all other copies. */
#define CLFERRY_ACCESS_READ 1
#define CLFERRY_ACCESS_MODIFY 2
/* The app will write every byte of the range, so nothing is fetched. */
#define CLFERRY_ACCESS_OVERWRITE 3

/* Declares how the app is going to use a range in `queue`, and returns when it is up to date there.
 * Fetching first waits for the queues of earlier declarations. *mem is the whole copy, which the
 * replica owns. Enqueue the commands on it before the next declaration. */
cl_int clferry_replica_use(clferry_replica *replica,
    cl_command_queue queue, size_t offset, size_t size, cl_uint access, cl_mem *mem);

/* Frees the copy on the queue's device, after sending what only it holds to another copy. If there is
 * no other, that gives CL_INVALID_VALUE. */
cl_int clferry_replica_evict(clferry_replica *replica, cl_command_queue queue);

/* Waits for the queues of earlier declarations, and frees all copies. NULL is allowed. */
void clferry_replica_destroy(clferry_replica *replica);

/* ---- The feed ----
 *
 * A feed prepares batches on a thread of its own, and uploads them ahead of the code that uses them.
 * On a driver that takes one thread at a time, as Oclgrind does, clferry_feed_next does that work itself.
 */

typedef struct clferry_feed clferry_feed;

/* Fills `batch`, which is *size bytes of pinned memory. It lowers *size for a shorter batch, or sets it
 * to 0 to end the feed. Any result but CL_SUCCESS ends the feed too, and clferry_feed_next returns it. */
typedef cl_int (*clferry_fill)(void *user_data, void *batch, size_t *size);

/* Starts to prepare batches of up to `size` bytes for the queue's device, from 1 to 1024 `ahead`. */
cl_int clferry_feed_create(clferry_engine *engine, cl_command_queue queue,
    size_t size, size_t ahead, clferry_fill fill, void *user_data, clferry_feed **feed);

/* Waits for the queue, takes the previous batch back, and gives the next one with its size. The feed
 * owns the buffer. At the end of the feed, *mem is NULL. `size` may be NULL. */
cl_int clferry_feed_next(clferry_feed *feed, cl_mem *mem, size_t *size);

/* Waits for the queue and for a call of `fill` that is under way, and frees the feed. NULL is allowed. */
void clferry_feed_destroy(clferry_feed *feed);

/* ---- CUDA pointers ----
 *
 * In a library that was built without the feature `cuda`, these give CL_INVALID_OPERATION.
 *
 * An address is a CUdeviceptr, or any pointer cast to one: device, managed, pinned or pageable
 * memory. A stream is a CUstream or cudaStream_t; NULL is the default stream, of the current context
 * and of the memory's. Each copy starts after the earlier work in its streams and queue, returns when
 * the bytes have arrived, and never times out. NVIDIA's OpenCL driver is not needed. A place with
 * CLFERRY_CUDA brings such memory to all other calls, where kernels pack, unpack and reduce it.
 *
 * Earlier work is what the stream holds when a call is made or an exchange is started, and
 * cudaStreamPerThread is the stream of the thread that does so. Transfers may run while the app
 * captures a graph, in any mode. A stream that is itself being captured gives CL_INVALID_VALUE.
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
