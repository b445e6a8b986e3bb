/* clferry between the ranks of an MPI job: messages, exchanges and collectives on device memory.
 *
 * Build with `mpicc` and `pkg-config --cflags --libs clferry-mpi`, or with CMake's target clferry::mpi.
 * MPI sees only host memory, so it needs no support for GPUs.
 *
 * A communicator, its requests and its exchanges may be used only by the thread that made it. Any other
 * gets CL_INVALID_OPERATION, except that under MPI_THREAD_MULTIPLE any one thread at a time may make a collective.
 * Plain MPI_Init is enough. Started messages go on by themselves within a node.
 * Between nodes they do so under MPI_THREAD_MULTIPLE, and otherwise only within calls on one of those three.
 *
 * Until a message or an exchange with other ranks has been joined or waited for, a clferry call that conflicts with
 * its bytes gives CL_INVALID_OPERATION. A place of size 0 needs no memory.
 *
 * Results and places are as in clferry.h. A failure on another rank gives CL_OUT_OF_RESOURCES, and sizes
 * that differ between ranks give CL_INVALID_VALUE.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef CLFERRY_MPI_H
#define CLFERRY_MPI_H

#include <clferry.h>
#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Communicators ---- */

typedef struct clferry_comm clferry_comm;

/* Duplicates an intracommunicator, so our messages never match the app's. All its ranks call this. On
 * failure *comm is NULL. */
cl_int clferry_comm_create(clferry_engine *engine, MPI_Comm mpi, clferry_comm **comm);

/* The same for a Fortran handle. The Fortran module calls it. */
cl_int clferry_comm_create_f(clferry_engine *engine, MPI_Fint mpi, clferry_comm **comm);

/* All ranks call this, before MPI_Finalize. Messages that have met their receive are finished. All others
 * fail, and so do exchanges. NULL is allowed. */
void clferry_comm_destroy(clferry_comm *comm);

/* ---- Messages ----
 *
 * A message starts after the earlier work in its place's queue or stream. Messages keep MPI's order for
 * each rank and tag, and both ends must have the same size, which may exceed 2 GiB. A send ends when its
 * receive has, as with MPI_Ssend, so a failure gives an error at both ends. A call that refuses its
 * arguments has sent and received nothing.
 *
 * `rank` may be MPI_PROC_NULL, and a receive takes MPI_ANY_SOURCE and MPI_ANY_TAG. `status` may be NULL.
 * Afterwards clferry_last_route gives "network", "shared-ring" or "shared-device".
 */

/* The other end of a message. */
typedef struct clferry_status {
    int rank;
    int tag;
} clferry_status;

cl_int clferry_send(clferry_comm *comm, const clferry_place *src, size_t size, int rank, int tag);

cl_int clferry_recv(clferry_comm *comm, const clferry_place *dst, size_t size, int rank, int tag,
    clferry_status *status);

/* Both at once. The source and the destination must not overlap. */
cl_int clferry_sendrecv(clferry_comm *comm,
    const clferry_place *src, size_t src_size, int to, int send_tag,
    const clferry_place *dst, size_t dst_size, int from, int recv_tag, clferry_status *status);

typedef struct clferry_request clferry_request;

/* These return at once. Until the request has ended, commands may use only the buffer's other bytes. */
cl_int clferry_isend(clferry_comm *comm, const clferry_place *src, size_t size, int rank, int tag,
    clferry_request **request);

cl_int clferry_irecv(clferry_comm *comm, const clferry_place *dst, size_t size, int rank, int tag,
    clferry_request **request);

/* Returns the message's result when it has ended, and frees the request. */
cl_int clferry_request_wait(clferry_request *request, clferry_status *status);

/* Sets *ended to whether it has ended, without waiting. If so, this counts as the wait. */
cl_int clferry_request_test(clferry_request *request, cl_bool *ended, clferry_status *status);

/* Waits for all `count` requests, frees them and sets them to NULL, even if some fail. It returns the first
 * failure. Entries that are NULL are skipped. `statuses` is NULL, or has `count` entries. */
cl_int clferry_request_wait_all(clferry_request *requests[], size_t count, clferry_status statuses[]);

/* The same for the first of them to end, whose position from 0 it puts in *index. That is `count` if all are NULL. */
cl_int clferry_request_wait_any(clferry_request *requests[], size_t count, size_t *index, clferry_status *status);

/* Waits until a message that no receive has met is there, and gives its rank, its tag and its size. The next
 * receive with that rank and tag gets this message. `size` may be NULL. MPI_PROC_NULL gives size 0 at once. */
cl_int clferry_probe(clferry_comm *comm, int rank, int tag, clferry_status *status, size_t *size);

/* The same without waiting. It sets *found to whether there is such a message. */
cl_int clferry_iprobe(clferry_comm *comm, int rank, int tag, cl_bool *found, clferry_status *status, size_t *size);

/* ---- Exchanges ----
 *
 * An exchange may mix local moves with pieces that it sends and receives. At each step it sends one run
 * of chunks to each neighbour, however many pieces it has.
 *
 * Two ranks pair their exchanges in the order in which they first start them, and never with the messages
 * above. That start checks that each tag has the same bytes at both ends; the pieces of one tag are joined
 * in the order added. After it, no piece can be added.
 *
 * A source that cannot be read fails the step on both ranks, and a destination that cannot be written
 * fails it on its own. A mismatch, an overlap, a cancel or a destroyed exchange ends it for good on its
 * neighbours too. A start that finds its bytes in use can be repeated, and the neighbours wait for that.
 */

/* The arguments are as for clferry_copy_rect. With MPI_PROC_NULL, nothing is added. */
cl_int clferry_exchange_add_send(clferry_exchange *exchange, clferry_comm *comm,
    const clferry_rect *src, const size_t region[3], int rank, int tag);

cl_int clferry_exchange_add_recv(clferry_exchange *exchange, clferry_comm *comm,
    const clferry_rect *dst, const size_t region[3], int rank, int tag);

/* As clferry_exchange_add_blocks, among the blocks of all ranks, of which there may be 1,048,576. All ranks call
 * this, each with its own blocks, which may be none. If the blocks do not fit together, or the other arguments
 * differ between ranks that have blocks, all get CL_INVALID_VALUE. If any rank fails, all get an error, and
 * nothing is added on any. */
cl_int clferry_exchange_add_rank_blocks(clferry_exchange *exchange, clferry_comm *comm,
    const clferry_block blocks[], size_t count, size_t cell_size, const size_t period[3], cl_bool corners, int tag);

/* As clferry_grid_block, for this rank's block. A Cartesian communicator gives the grid's `blocks` and
 * `periodic`: its first dimension is the grid's first axis. In any other, rank i has block i. */
cl_int clferry_comm_block(clferry_comm *comm, const clferry_grid *grid, size_t origin[3], size_t size[3]);

/* Adds all that fills the halo of one field, of which `block` is this rank's. */
cl_int clferry_exchange_add_rank_halos(clferry_exchange *exchange, clferry_comm *comm,
    const clferry_grid *grid, size_t cell_size, const clferry_place *block, int tag);

/* ---- Collectives ----
 *
 * All ranks make the same call. It starts after the earlier work in its queues, and returns when it has
 * ended. If the ranks' arguments differ, or one rank fails, all get an error. A source may be the very
 * part of the destination that it fills; any other overlap gives CL_MEM_COPY_OVERLAP.
 */

cl_int clferry_comm_broadcast(clferry_comm *comm, const clferry_place *place, size_t size, int root);

/* Joins the ranks' sources of `size` bytes, one after the other, in each destination. */
cl_int clferry_comm_all_gather(clferry_comm *comm, const clferry_place *src, const clferry_place *dst, size_t size);

/* Each place has `size` bytes for each rank. Part j of rank i's source becomes part i at rank j. */
cl_int clferry_comm_all_to_all(clferry_comm *comm, const clferry_place *src, const clferry_place *dst, size_t size);

/* As clferry_all_reduce. */
cl_int clferry_comm_all_reduce(clferry_comm *comm, const clferry_place *src, const clferry_place *dst,
    size_t length, cl_uint data_type, cl_uint operation);

#ifdef __cplusplus
}
#endif

#endif /* CLFERRY_MPI_H */
