/* What the files of clferry-mpi-bench share. */
#ifndef CLFERRY_BENCH_H
#define CLFERRY_BENCH_H

#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>

#define MIB ((size_t)1 << 20)

enum { SOURCE, DESTINATION };

extern int rank, peer;

void fail(const char *reason);
void check(cl_int code);

/* ---- The device: opencl.c or cuda.c ---- */

typedef struct {
    char name[256];
    /* The source and the destination, each on the device and in pinned memory. */
    clferry_place ends[2];
    cl_uint *pinned[2];
    /* These enqueue a copy between an end and the same bytes of its pinned memory. */
    void (*read)(int end, size_t offset, size_t size);
    void (*write)(int end, size_t offset, size_t size);
    void (*finish)(void);
    /* Whether MPI can be given the ends' pointers. */
    int is_known_to_mpi;
} device;

/* Each end gets `room` bytes. */
device open_opencl(size_t room);
device open_cuda(size_t room);

int mpi_takes_cuda(void);

/* Enqueues a kernel of kernels.cl in the CUDA device's stream. */
void launch(const char *name, size_t threads, void *arguments[]);

/* ---- Timing: timing.c ---- */

/* One way of doing some work. A row has up to three: the baseline, clferry's, and MPI's on device memory. */
typedef void way(void);

/* A way may set this to the part of its time that it spent in MPI, which no overlap with the device can hide. */
extern double seconds_in_mpi;

void print_header(const char *baseline, const char *ours);

/* Each call of a way does the work `repeats` times. `verify` runs a way on fresh data, and compares its result. */
void print_row(const char *name, size_t size, way *const ways[3], void (*verify)(way *), int repeats);

/* ---- The rows: messages.c and grids.c ---- */

#define FACES 3

/* The room that each end needs. */
size_t room_for_messages(size_t most);
size_t room_for_grids(size_t most);

void time_messages(const device *on, clferry_engine *ferry, clferry_comm *comm, size_t most);
void time_compression(const device *on, clferry_engine *ferry, clferry_comm *comm, size_t most, const char *path);

/* For CUDA alone. */
void time_grids(const device *on, clferry_engine *ferry, clferry_comm *comm, size_t most);

#endif /* CLFERRY_BENCH_H */
