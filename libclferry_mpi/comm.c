/* The whole of libclferry_mpi, which is compiled against the user's MPI. It hands libclferry the few MPI
 * calls that it needs, as a table of functions. src/ops/mpi/backend.rs says what each must do, and
 * src/ffi/mpi/comm.rs has the table's other side. */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>
#include <stdint.h>
#include <stdlib.h>

enum { SEND, SYNCHRONOUS_SEND, RECEIVE, BARRIER, BROADCAST, ALL_GATHER, ALL_GATHER_ON_NODE, ALL_TO_ALL, ALL_REDUCE };

typedef struct {
    uint32_t kind;
    int peer, tag, count;
    uint32_t data_type, operation;
    const void *src;
    void *dst;
} call;

typedef struct {
    int rank, size, node_size, dimensions, counts[3], periodic[3];
} membership;

typedef struct {
    MPI_Comm comm, node;
    /* Once `duplicate` has been called, libclferry frees the context. Until then, this says so to the caller. */
    int *is_duplicated;
} context;

typedef struct {
    uint32_t version;
    int proc_null, any_source, any_tag;
    const char *refusal;
    context *own;
    int (*is_running)(context *);
    void (*duplicate)(context *, membership *);
    uint64_t (*start)(context *, const call *);
    int (*test)(context *, uint64_t);
    int (*probe)(context *, int, int *, int *);
    void (*free)(context *);
} backend;

cl_int clferry_comm_create_over(clferry_engine *engine, const backend *mpi, clferry_comm **comm);

/* A request is a pointer in some implementations, and an integer in others. */
typedef union {
    uint64_t bits;
    MPI_Request request;
} request_bits;

static int is_running(context *own) {
    int began, ended;
    (void)own;
    MPI_Initialized(&began);
    MPI_Finalized(&ended);
    return began && !ended;
}

static void duplicate(context *own, membership *found) {
    int topology, coordinates[3];
    *own->is_duplicated = 1;
    MPI_Comm_dup(own->comm, &own->comm);
    MPI_Comm_set_errhandler(own->comm, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(own->comm, &found->rank);
    MPI_Comm_size(own->comm, &found->size);
    MPI_Comm_split_type(own->comm, MPI_COMM_TYPE_SHARED, found->rank, MPI_INFO_NULL, &own->node);
    MPI_Comm_size(own->node, &found->node_size);
    MPI_Topo_test(own->comm, &topology);
    if (topology == MPI_CART) MPI_Cartdim_get(own->comm, &found->dimensions);
    if (found->dimensions >= 1 && found->dimensions <= 3) {
        MPI_Cart_get(own->comm, found->dimensions, found->counts, found->periodic, coordinates);
    }
}

static uint64_t start(context *own, const call *c) {
    const MPI_Datatype types[] = {MPI_INT32_T, MPI_UINT32_T, MPI_INT64_T, MPI_UINT64_T, MPI_FLOAT, MPI_DOUBLE};
    const MPI_Op operations[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
    const MPI_Datatype byte = MPI_UINT8_T;
    const MPI_Comm comm = c->kind == ALL_GATHER_ON_NODE ? own->node : own->comm;
    request_bits made = {0};
    switch (c->kind) {
    case SEND: MPI_Isend(c->src, c->count, byte, c->peer, c->tag, comm, &made.request); break;
    case SYNCHRONOUS_SEND: MPI_Issend(c->src, c->count, byte, c->peer, c->tag, comm, &made.request); break;
    case RECEIVE: MPI_Irecv(c->dst, c->count, byte, c->peer, c->tag, comm, &made.request); break;
    case BARRIER: MPI_Ibarrier(comm, &made.request); break;
    case BROADCAST: MPI_Ibcast(c->dst, c->count, byte, c->peer, comm, &made.request); break;
    case ALL_GATHER:
    case ALL_GATHER_ON_NODE: MPI_Iallgather(c->src, c->count, byte, c->dst, c->count, byte, comm, &made.request); break;
    case ALL_TO_ALL: MPI_Ialltoall(c->src, c->count, byte, c->dst, c->count, byte, comm, &made.request); break;
    case ALL_REDUCE:
        MPI_Iallreduce(c->src, c->dst, c->count, types[c->data_type - CLFERRY_INT32],
                       operations[c->operation - CLFERRY_SUM], comm, &made.request);
    }
    return made.bits;
}

static int test(context *own, uint64_t bits) {
    request_bits pending = {bits};
    int done;
    (void)own;
    MPI_Test(&pending.request, &done, MPI_STATUS_IGNORE);
    return done;
}

static int probe(context *own, int tag, int *from, int *length) {
    MPI_Status status;
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, own->comm, &found, &status);
    if (found) {
        *from = status.MPI_SOURCE;
        MPI_Get_count(&status, MPI_UINT8_T, length);
    }
    return found;
}

static void free_context(context *own) {
    MPI_Comm_free(&own->node);
    MPI_Comm_free(&own->comm);
    free(own);
}

static const char *refusal_of(MPI_Comm mpi) {
    int is_main, level, is_inter;
    if (!is_running(NULL)) return "MPI has not been initialised, or has been finalised";
    MPI_Is_thread_main(&is_main);
    MPI_Query_thread(&level);
    if (!is_main && level < MPI_THREAD_SERIALIZED) {
        return "at this level of threading, only the thread that initialised MPI may use it";
    }
    if (mpi == MPI_COMM_NULL) return "the communicator is MPI_COMM_NULL";
    MPI_Comm_test_inter(mpi, &is_inter);
    return is_inter ? "an intercommunicator cannot be wrapped; merge it first" : NULL;
}

cl_int clferry_comm_create(clferry_engine *engine, MPI_Comm mpi, clferry_comm **comm) {
    int is_duplicated = 0;
    context *own = malloc(sizeof *own);
    if (own) *own = (context){mpi, MPI_COMM_NULL, &is_duplicated};
    const char *refusal = own ? refusal_of(mpi) : "the host is out of memory";
    const backend table = {
        1, MPI_PROC_NULL, MPI_ANY_SOURCE, MPI_ANY_TAG, refusal, own, is_running, duplicate, start, test, probe, free_context,
    };
    const cl_int code = clferry_comm_create_over(engine, &table, comm);
    if (!is_duplicated) free(own);
    return code;
}

cl_int clferry_comm_create_f(clferry_engine *engine, MPI_Fint mpi, clferry_comm **comm) {
    return clferry_comm_create(engine, is_running(NULL) ? MPI_Comm_f2c(mpi) : MPI_COMM_NULL, comm);
}
