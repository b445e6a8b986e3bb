/* A kernel on one device, a copy, and a kernel on another, in the app's own contexts.
 *
 *     cc two_devices.c $(pkg-config --cflags --libs clferry) && ./a.out [FROM [TO]]
 *
 * FROM and TO are indices from `clferry devices`. It compiles as C99 and as C++.
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20, MOST_PLATFORMS = 16, MOST_DEVICES = 64 };

static const char *SOURCE =
    "kernel void scale_and_add(global uint *values, uint factor, uint term) {"
    "    size_t i = get_global_id(0);"
    "    values[i] = values[i] * factor + term;"
    "}";

typedef struct {
    cl_context context;
    cl_command_queue queue;
    cl_kernel kernel;
    cl_mem values;
} side;

static void check(cl_int code, const char *what) {
    if (code != CL_SUCCESS) {
        fprintf(stderr, "%s failed with %d. %s\n", what, code, clferry_last_error());
        exit(EXIT_FAILURE);
    }
}

static cl_uint list_devices(cl_device_id *devices) {
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint platform_count = 0, total = 0;
    check(clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count), "listing platforms");
    for (cl_uint i = 0; i < platform_count && i < MOST_PLATFORMS; i++) {
        cl_uint count = 0, room = MOST_DEVICES - total;
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, room, devices + total, &count) == 0) {
            total += count < room ? count : room;
        }
    }
    return total;
}

static side set_up(cl_device_id device, cl_uint *initial) {
    side made;
    cl_int code;
    char name[256] = "";
    clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
    printf("using %s\n", name);

    made.context = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    check(code, "making a context");
    made.queue = clCreateCommandQueue(made.context, device, 0, &code);
    check(code, "making a queue");
    made.values = clCreateBuffer(made.context, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR,
                                 COUNT * sizeof *initial, initial, &code);
    check(code, "making a buffer");
    cl_program program = clCreateProgramWithSource(made.context, 1, &SOURCE, NULL, &code);
    check(code, "making a program");
    check(clBuildProgram(program, 1, &device, "", NULL, NULL), "building");
    made.kernel = clCreateKernel(program, "scale_and_add", &code);
    check(code, "making a kernel");
    clReleaseProgram(program);
    return made;
}

static void scale_and_add(side *on, cl_uint factor, cl_uint term) {
    size_t count = COUNT;
    check(clSetKernelArg(on->kernel, 0, sizeof(cl_mem), &on->values), "setting an argument");
    check(clSetKernelArg(on->kernel, 1, sizeof factor, &factor), "setting an argument");
    check(clSetKernelArg(on->kernel, 2, sizeof term, &term), "setting an argument");
    check(clEnqueueNDRangeKernel(on->queue, on->kernel, 1, NULL, &count, NULL, 0, NULL, NULL),
          "launching");
}

static void tear_down(side *done) {
    clReleaseKernel(done->kernel);
    clReleaseMemObject(done->values);
    clReleaseCommandQueue(done->queue);
    clReleaseContext(done->context);
}

static cl_device_id pick(cl_device_id *devices, cl_uint count, const char *text, cl_uint usual) {
    char *end = NULL;
    unsigned long index = text ? strtoul(text, &end, 10) : usual;
    if (index >= count || (text && (end == text || *end))) {
        fprintf(stderr, "there are %u devices; name one by its index\n", count);
        exit(EXIT_FAILURE);
    }
    return devices[index];
}

int main(int argc, char **argv) {
    static cl_uint values[COUNT];
    cl_device_id devices[MOST_DEVICES];
    cl_uint count = list_devices(devices);
    side b = set_up(pick(devices, count, argc > 2 ? argv[2] : NULL, count - 1), values);
    for (cl_uint i = 0; i < COUNT; i++) {
        values[i] = i;
    }
    side a = set_up(pick(devices, count, argc > 1 ? argv[1] : NULL, 0), values);
    clferry_engine *ferry;
    check(clferry_create(&ferry), "clferry_create");

    /* There and back. Each copy waits for the kernel before it, and the next waits for the copy. */
    scale_and_add(&a, 3, 1);
    check(clferry_enqueue_copy(ferry, a.queue, a.values, 0, b.queue, b.values, 0, sizeof values,
                               0, NULL, NULL),
          "clferry_enqueue_copy");
    scale_and_add(&b, 2, 5);
    check(clferry_copy(ferry, b.queue, b.values, 0, a.queue, a.values, 0, sizeof values),
          "clferry_copy");
    check(clEnqueueReadBuffer(a.queue, a.values, CL_TRUE, 0, sizeof values, values, 0, NULL, NULL),
          "reading");

    cl_uint wrong = 0;
    for (cl_uint i = 0; i < COUNT; i++) {
        wrong += values[i] != (i * 3 + 1) * 2 + 5;
    }
    printf("%u of %d values are wrong; the copy went by %s\n", wrong, COUNT, clferry_last_route());
    clferry_destroy(ferry);
    tear_down(&a);
    tear_down(&b);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
