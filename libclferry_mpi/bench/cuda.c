/* Ends behind CUDA pointers. The driver is loaded at run time, so that building needs no toolkit. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

static const char KERNELS[] =
#include "kernels.ptx.h"
    ;

enum { BLOCK = 256, STREAM_NON_BLOCKING = 1 };

typedef int copy_call(void *, const void *, size_t, void *);
typedef int synchronize_call(void *);
typedef int get_function_call(void **, void *, const char *);
typedef int launch_call(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

/* The functions that are timed, and so are found only once. */
static struct {
    copy_call *upload, *download;
    synchronize_call *synchronize;
    get_function_call *get_function;
    launch_call *launch;
} cu;

static void *driver, *stream, *module;
static device own;

static void check_cuda(int code) {
    char text[64];
    snprintf(text, sizeof text, "a CUDA call gave the code %d", code);
    if (code != 0) fail(text);
}

typedef void function(void);

/* It is NULL if the library has no such function. */
static function *find(void *library, const char *name) {
    const union {
        void *object;
        function *code;
    } found = {dlsym(library, name)};
    return found.code;
}

/* Calls one of the driver's functions, whose parameters have these types. */
#define CALL(name, types, arguments) check_cuda(((int(*) types)find(driver, #name))arguments)

static void read_end(int end, size_t offset, size_t size) {
    check_cuda(cu.download(own.pinned[end] + offset / 4, (char *)own.ends[end].host + offset, size, stream));
}

static void write_end(int end, size_t offset, size_t size) {
    check_cuda(cu.upload((char *)own.ends[end].host + offset, own.pinned[end] + offset / 4, size, stream));
}

static void finish(void) { check_cuda(cu.synchronize(stream)); }

void launch(const char *name, size_t threads, void *arguments[]) {
    void *kernel;
    check_cuda(cu.get_function(&kernel, module, name));
    check_cuda(cu.launch(kernel, (unsigned)((threads + BLOCK - 1) / BLOCK), 1, 1, BLOCK, 1, 1, 0, stream, arguments, NULL));
}

/* The ranks take the GPUs in turn. MPI has not started, so their numbers come from the launcher of Open MPI or MPICH. */
device open_cuda(size_t room) {
    int count = 0;
    void *context;
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) fail("--cuda needs NVIDIA's driver, and libcuda.so.1 was not found");
    cu.upload = (copy_call *)find(driver, "cuMemcpyHtoDAsync_v2");
    cu.download = (copy_call *)find(driver, "cuMemcpyDtoHAsync_v2");
    cu.synchronize = (synchronize_call *)find(driver, "cuStreamSynchronize");
    cu.get_function = (get_function_call *)find(driver, "cuModuleGetFunction");
    cu.launch = (launch_call *)find(driver, "cuLaunchKernel");
    own = (device){.read = read_end, .write = write_end, .finish = finish};
    CALL(cuInit, (unsigned), (0));
    CALL(cuDeviceGetCount, (int *), (&count));
    if (count == 0) fail("CUDA finds no GPU");
    const char *number = getenv("OMPI_COMM_WORLD_LOCAL_RANK") ? getenv("OMPI_COMM_WORLD_LOCAL_RANK") : getenv("MPI_LOCALRANKID");
    const int gpu = number && count > 0 ? atoi(number) % count : 0;
    CALL(cuDeviceGetName, (char *, int, int), (own.name, sizeof own.name, gpu));
    CALL(cuDevicePrimaryCtxRetain, (void **, int), (&context, gpu));
    CALL(cuCtxSetCurrent, (void *), (context));
    CALL(cuStreamCreate, (void **, unsigned), (&stream, STREAM_NON_BLOCKING));
    CALL(cuModuleLoadData, (void **, const char *), (&module, KERNELS));
    for (int end = 0; end < 2; end++) {
        own.ends[end] = (clferry_place){.queue = stream, .mem = CLFERRY_CUDA};
        CALL(cuMemAlloc_v2, (void **, size_t), (&own.ends[end].host, room));
        CALL(cuMemAllocHost_v2, (cl_uint **, size_t), (&own.pinned[end], room));
    }
    return own;
}

int mpi_takes_cuda(void) {
    /* Open MPI and MPICH both have this function, unless they are old. */
    int (*const ask)(void) = (int (*)(void))find(dlopen(NULL, RTLD_NOW), "MPIX_Query_cuda_support");
    return ask && ask();
}
