/* The few MPI calls that clferry needs, as a table of functions. src/wire/mpi/backend.rs says what each must
 * do, and src/wire/mpi/table.rs has the table's other side. */
#ifndef CLFERRY_BACKEND_H
#define CLFERRY_BACKEND_H

#include <mpi.h>
#include <stdint.h>

typedef struct {
    uint32_t kind;
    int peer, tag, count;
    uint32_t data_type, operation;
    const void *src;
    void *dst;
} call;

typedef struct {
    int rank, size, node_size, allows_any_thread, dimensions, counts[3], periodic[3];
} membership;

/* A handle is a pointer in some implementations, and an integer in others. */
typedef union {
    uint64_t bits;
    MPI_Comm comm;
    MPI_Request request;
} handle;

/* The communicator, and that of its ranks on this node. clferry keeps them, and passes them to each function. */
typedef struct {
    handle all, node;
} communicators;

typedef struct {
    uint32_t version;
    int proc_null, any_source, any_tag;
    const char *refusal;
    communicators app;
    int (*is_running)(void);
    void (*duplicate)(communicators *, membership *);
    uint64_t (*start)(const communicators *, const call *);
    int (*test)(uint64_t);
    int (*probe)(const communicators *, int, int *, int *);
    void (*free)(communicators *);
} backend;

__attribute__((visibility("hidden"))) backend clferry_backend_over(MPI_Comm mpi);

#endif /* CLFERRY_BACKEND_H */
