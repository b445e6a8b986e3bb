/* Fills in the table of backend.h with the MPI that this file is compiled against. */
#include "backend.h"

#include <stddef.h>

enum { SEND, SYNCHRONOUS_SEND, RECEIVE, BARRIER, BROADCAST, ALL_GATHER, ALL_GATHER_ON_NODE, ALL_TO_ALL, ALL_REDUCE };

/* The first of the types, and the first of the operations, as clferry.h numbers them. */
enum { FIRST_TYPE = 1, FIRST_OPERATION = 11 };

static int is_running(void) {
    int began, ended;
    MPI_Initialized(&began);
    MPI_Finalized(&ended);
    return began && !ended;
}

static void duplicate(communicators *comms, membership *found) {
    int level, topology, coordinates[3];
    MPI_Query_thread(&level);
    found->allows_any_thread = level == MPI_THREAD_MULTIPLE;
    MPI_Comm_dup(comms->all.comm, &comms->all.comm);
    MPI_Comm_set_errhandler(comms->all.comm, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(comms->all.comm, &found->rank);
    MPI_Comm_size(comms->all.comm, &found->size);
    MPI_Comm_split_type(comms->all.comm, MPI_COMM_TYPE_SHARED, found->rank, MPI_INFO_NULL, &comms->node.comm);
    MPI_Comm_size(comms->node.comm, &found->node_size);
    MPI_Topo_test(comms->all.comm, &topology);
    if (topology == MPI_CART) MPI_Cartdim_get(comms->all.comm, &found->dimensions);
    if (found->dimensions >= 1 && found->dimensions <= 3) {
        MPI_Cart_get(comms->all.comm, found->dimensions, found->counts, found->periodic, coordinates);
    }
}

static uint64_t start(const communicators *comms, const call *c) {
    const MPI_Datatype types[] = {MPI_INT32_T, MPI_UINT32_T, MPI_INT64_T, MPI_UINT64_T, MPI_FLOAT, MPI_DOUBLE};
    const MPI_Op operations[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
    const MPI_Datatype byte = MPI_UINT8_T;
    const MPI_Comm comm = c->kind == ALL_GATHER_ON_NODE ? comms->node.comm : comms->all.comm;
    handle made = {0};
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
        MPI_Iallreduce(c->src, c->dst, c->count, types[c->data_type - FIRST_TYPE],
                       operations[c->operation - FIRST_OPERATION], comm, &made.request);
    }
    return made.bits;
}

static int test(uint64_t bits) {
    handle pending = {bits};
    int done;
    MPI_Test(&pending.request, &done, MPI_STATUS_IGNORE);
    return done;
}

static int probe(const communicators *comms, int tag, int *from, int *length) {
    MPI_Status status;
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, comms->all.comm, &found, &status);
    if (found) {
        *from = status.MPI_SOURCE;
        MPI_Get_count(&status, MPI_UINT8_T, length);
    }
    return found;
}

static void free_both(communicators *comms) {
    MPI_Comm_free(&comms->node.comm);
    MPI_Comm_free(&comms->all.comm);
}

static const char *refusal_of(MPI_Comm mpi) {
    int is_main, level, is_inter;
    if (!is_running()) return "MPI has not been initialised, or has been finalised";
    MPI_Is_thread_main(&is_main);
    MPI_Query_thread(&level);
    if (!is_main && level < MPI_THREAD_SERIALIZED) {
        return "at this level of threading, only the thread that initialised MPI may use it";
    }
    if (mpi == MPI_COMM_NULL) return "the communicator is MPI_COMM_NULL";
    MPI_Comm_test_inter(mpi, &is_inter);
    return is_inter ? "an intercommunicator cannot be wrapped; merge it first" : NULL;
}

backend clferry_backend_over(MPI_Comm mpi) {
    backend table = {
        2, MPI_PROC_NULL, MPI_ANY_SOURCE, MPI_ANY_TAG, refusal_of(mpi), {{0}, {0}},
        is_running, duplicate, start, test, probe, free_both,
    };
    table.app.all.comm = mpi;
    return table;
}
