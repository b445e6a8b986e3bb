/* Ends in OpenCL buffers. */
#include "bench.h"

static cl_command_queue queue;
static device own;

static void read_end(int end, size_t offset, size_t size) {
    check(clEnqueueReadBuffer(queue, own.ends[end].mem, CL_FALSE, offset, size, own.pinned[end] + offset / 4, 0, NULL, NULL));
}

static void write_end(int end, size_t offset, size_t size) {
    check(clEnqueueWriteBuffer(queue, own.ends[end].mem, CL_FALSE, offset, size, own.pinned[end] + offset / 4, 0, NULL, NULL));
}

static void finish(void) { check(clFinish(queue)); }

/* The ranks take a platform's GPUs in turn, or the first device if there is no GPU. */
static cl_device_id choose_device(void) {
    cl_platform_id platforms[16];
    cl_device_id devices[16];
    cl_uint count, found;
    check(clGetPlatformIDs(16, platforms, &count));
    for (cl_uint i = 0; i < count && i < 16; i++) {
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_GPU, 16, devices, &found) == CL_SUCCESS) return devices[rank % found];
    }
    check(clGetDeviceIDs(platforms[0], CL_DEVICE_TYPE_ALL, 1, devices, NULL));
    return devices[0];
}

device open_opencl(size_t room) {
    cl_int code;
    const cl_device_id chosen = choose_device();
    const cl_context context = clCreateContext(NULL, 1, &chosen, NULL, NULL, &code);
    check(code);
    queue = clCreateCommandQueue(context, chosen, 0, &code);
    check(code);
    own = (device){.read = read_end, .write = write_end, .finish = finish};
    check(clGetDeviceInfo(chosen, CL_DEVICE_NAME, sizeof own.name, own.name, NULL));
    for (int end = 0; end < 2; end++) {
        own.ends[end] = (clferry_place){.queue = queue, .mem = clCreateBuffer(context, CL_MEM_READ_WRITE, room, NULL, &code)};
        check(code);
        const cl_mem host = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, room, NULL, &code);
        own.pinned[end] = clEnqueueMapBuffer(queue, host, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, room, 0, NULL, NULL, &code);
        check(code);
    }
    return own;
}
