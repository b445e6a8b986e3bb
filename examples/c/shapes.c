/* Host memory, a rectangle, a batch and a broadcast, between two contexts on the first device.
 *
 *     cc shapes.c $(pkg-config --cflags --libs clferry) && ./a.out
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) check(call, #call)

/* Three rows of four. */
static const char GRID[] = "abcdefghijkl";
enum { SIZE = sizeof GRID - 1 };

static void check(cl_int code, const char *call) {
    if (code != CL_SUCCESS) {
        fprintf(stderr, "%s gave %d. %s\n", call, code, clferry_last_error());
        exit(EXIT_FAILURE);
    }
}

static void expect(const char *what, const void *found, const char *expected) {
    printf("%s: %.*s\n", what, (int)strlen(expected), (const char *)found);
    if (memcmp(found, expected, strlen(expected)) != 0) {
        fprintf(stderr, "that should be %s\n", expected);
        exit(EXIT_FAILURE);
    }
}

static clferry_place at(clferry_place place, size_t offset) {
    place.offset = offset;
    return place;
}

int main(void) {
    const cl_ulong options[] = {CLFERRY_PINNED_BUDGET, 32 << 20, 0};
    clferry_engine *ferry;
    CHECK(clferry_create_with(&ferry, options));

    cl_platform_id platform;
    cl_device_id device;
    CHECK(clGetPlatformIDs(1, &platform, NULL));
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context contexts[2];
    clferry_place buffers[2] = {{0}}, host = {0};
    for (int i = 0; i < 2; i++) {
        cl_int code;
        contexts[i] = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
        check(code, "clCreateContext");
        buffers[i].queue = clCreateCommandQueue(contexts[i], device, 0, &code);
        check(code, "clCreateCommandQueue");
        CHECK(clferry_alloc(ferry, buffers[i].queue, SIZE, NULL, &buffers[i].mem));
    }
    const clferry_place x = buffers[0], y = buffers[1];
    CHECK(clferry_calibrate(ferry, x.queue, y.queue));
    CHECK(clferry_alloc_host(ferry, y.queue, SIZE, &host.host));
    CHECK(clferry_write(ferry, GRID, x.queue, x.mem, 0, SIZE));

    const clferry_rect second_column = {x, {1, 0, 0}, 4, 0}, packed = {y, {0, 0, 0}, 0, 0};
    const size_t region[] = {1, 3, 1};
    CHECK(clferry_copy_rect(ferry, &second_column, &packed, region));
    CHECK(clferry_read(ferry, y.queue, y.mem, 0, host.host, 3));
    expect("the second column", host.host, "bfj");

    const clferry_piece pieces[] = {{at(x, 10), host, 2}, {y, at(host, 2), 1}};
    CHECK(clferry_copy_batch(ferry, pieces, 2));
    expect("pieces of both buffers", host.host, "klb");

    const clferry_place both[] = {y, host};
    CHECK(clferry_broadcast(ferry, &x, both, 2, SIZE));
    expect("the whole grid", host.host, GRID);

    CHECK(clferry_enqueue_copy(ferry, y.queue, y.mem, 8, x.queue, x.mem, 0, 4, 0, NULL, NULL));
    CHECK(clferry_finish(ferry));
    CHECK(clferry_read(ferry, x.queue, x.mem, 0, host.host, SIZE));
    expect("its last row, copied back over the first", host.host, "ijklefghijkl");

    CHECK(clferry_free_host(ferry, host.host));
    for (int i = 0; i < 2; i++) {
        CHECK(clferry_forget_context(ferry, contexts[i]));
        clReleaseMemObject(buffers[i].mem);
        clReleaseCommandQueue(buffers[i].queue);
        clReleaseContext(contexts[i]);
    }
    clferry_destroy(ferry);
    return EXIT_SUCCESS;
}
