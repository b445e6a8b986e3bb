/* A plain OpenCL program that knows nothing of clferry. It times its own reads and writes, on a GPU if
 * there is one, so that a run by itself can be compared with one under `clferry run`.
 *
 *     cc -O2 plain_transfers.c -lOpenCL && ./a.out && clferry run -- ./a.out
 *
 * Its argument is the most MiB that it moves at once, 384 by default.
 */
#define _POSIX_C_SOURCE 199309L
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MIB ((size_t)1 << 20)
#define ROUNDS 15

static cl_command_queue queues[2];
static cl_mem buffers[2], image;
static size_t size, region[3] = {6000, 1, 1};
static unsigned char *sent, *received;

static void check(cl_int code) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL gave the error %d\n", code);
    exit(EXIT_FAILURE);
}

static void write_buffer(void) {
    check(clEnqueueWriteBuffer(queues[0], buffers[0], CL_TRUE, 0, size, sent, 0, NULL, NULL));
}

static void read_buffer(void) {
    check(clEnqueueReadBuffer(queues[0], buffers[0], CL_TRUE, 0, size, received, 0, NULL, NULL));
}

static void write_image(void) {
    check(clEnqueueWriteImage(queues[0], image, CL_TRUE, (size_t[3]){0}, region, 0, 0, sent, 0, NULL, NULL));
}

static void read_image(void) {
    check(clEnqueueReadImage(queues[0], image, CL_TRUE, (size_t[3]){0}, region, 0, 0, received, 0, NULL, NULL));
}

static void both_ways_at_once(void) {
    check(clEnqueueReadBuffer(queues[0], buffers[0], CL_FALSE, 0, size, received, 0, NULL, NULL));
    check(clEnqueueWriteBuffer(queues[1], buffers[1], CL_FALSE, 0, size, sent, 0, NULL, NULL));
    check(clFinish(queues[1]));
}

/* The driver refuses these at once, so they show what the layer itself costs. */
static void a_thousand_calls(void) {
    for (int i = 0; i < 1000; i++) clEnqueueReadBuffer(queues[0], buffers[0], CL_TRUE, 0, 1, NULL, 0, NULL, NULL);
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_median(const char *name, void (*work)(void)) {
    double microseconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        struct timespec began, ended;
        clock_gettime(CLOCK_MONOTONIC, &began);
        work();
        check(clFinish(queues[0]));
        clock_gettime(CLOCK_MONOTONIC, &ended);
        microseconds[round] = (ended.tv_sec - began.tv_sec) * 1e6 + (ended.tv_nsec - began.tv_nsec) / 1e3;
    }
    qsort(microseconds, ROUNDS, sizeof *microseconds, compare);
    printf("%-14s %9zu KiB %10.1f us\n", name, size >> 10, microseconds[ROUNDS / 2]);
}

static void time_both(const char *up, void (*upload)(void), const char *down, void (*download)(void)) {
    for (size_t i = 0; i < size; i++) sent[i] = (unsigned char)((i + size) * 2654435761u >> 24);
    print_median(up, upload);
    print_median(down, download);
    if (memcmp(sent, received, size) == 0) return;
    fprintf(stderr, "the bytes that came back are wrong\n");
    exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    const size_t most = (argc > 1 && atoi(argv[1]) > 4 ? (size_t)atoi(argv[1]) : 384) * MIB;
    cl_platform_id platforms[16];
    cl_device_id device;
    cl_uint count;
    cl_int code;
    check(clGetPlatformIDs(16, platforms, &count));
    check(clGetDeviceIDs(platforms[0], CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    for (cl_uint i = 0; i < count && i < 16; i++) {
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_GPU, 1, &device, NULL) == CL_SUCCESS) break;
    }
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    check(code);
    for (int i = 0; i < 2; i++) {
        queues[i] = clCreateCommandQueue(context, device, 0, &code);
        check(code);
        buffers[i] = clCreateBuffer(context, CL_MEM_READ_WRITE, most, NULL, &code);
        check(code);
    }
    sent = calloc(most, 1), received = calloc(most, 1);
    if (!sent || !received) return EXIT_FAILURE;

    region[1] = most / MIB * 1000000 / (region[0] * 16);
    const cl_image_desc shape = {.image_type = CL_MEM_OBJECT_IMAGE2D, .image_width = region[0], .image_height = region[1]};
    image = clCreateImage(context, CL_MEM_READ_WRITE, &(cl_image_format){CL_RGBA, CL_FLOAT}, &shape, NULL, &code);
    check(code);
    size = region[0] * region[1] * 16;
    time_both("image up", write_image, "image down", read_image);
    for (size = 4 << 10; size <= most; size *= size >= MIB && size < 16 * MIB ? 2 : 4) {
        time_both("up", write_buffer, "down", read_buffer);
    }
    for (size = 5 * MIB / 2; size <= most; size *= 8) print_median("not blocking", both_ways_at_once);
    size = 0;
    print_median("1000 calls", a_thousand_calls);

    free(sent), free(received);
    size = most / 2;
    cl_mem pinned = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, 2 * size, NULL, &code);
    check(code);
    sent = clEnqueueMapBuffer(queues[0], pinned, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, 2 * size, 0, NULL, NULL, &code);
    check(code);
    received = sent + size;
    time_both("pinned up", write_buffer, "pinned down", read_buffer);
    return EXIT_SUCCESS;
}
