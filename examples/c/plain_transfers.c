/* A plain OpenCL program that knows nothing of clferry. It times its own reads and writes, on a GPU if
 * there is one, so that a run by itself can be compared with one under `clferry run`.
 *
 *     cc -O2 plain_transfers.c -lOpenCL && ./a.out && clferry run -- ./a.out
 *
 * Each work is timed on the same pageable memory again and again, and on memory that is mapped anew for each call. It
 * is also timed past the loader and any layer: on memory that the program has pinned, and on new memory. The
 * argument is the most MiB that it moves at once, 384 by default.
 */
#define _DEFAULT_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl_icd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define MIB ((size_t)1 << 20)
#define MOST_ROUNDS 301

static cl_command_queue queues[2];
static cl_mem buffers[2], image;
static size_t most, size, region[3] = {6000, 1, 1};
/* The memory of the calls that are being timed, and the pairs that it is taken from. */
static unsigned char *sent, *received, *pageable[2], *pinned[2];

/* The calls as the loader offers them, and as the driver does. Every OpenCL object begins with the driver's table. */
static const cl_icd_dispatch LOADER = {.clEnqueueWriteBuffer = clEnqueueWriteBuffer, .clEnqueueReadBuffer = clEnqueueReadBuffer,
                                       .clEnqueueWriteImage = clEnqueueWriteImage, .clEnqueueReadImage = clEnqueueReadImage};
#define DRIVER (**(const cl_icd_dispatch **)queues[0])
static const cl_icd_dispatch *api;

static void check(cl_int code) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL gave the error %d\n", code);
    exit(EXIT_FAILURE);
}

static void write_buffer(void) {
    check(api->clEnqueueWriteBuffer(queues[0], buffers[0], CL_TRUE, 0, size, sent, 0, NULL, NULL));
}

static void read_buffer(void) {
    check(api->clEnqueueReadBuffer(queues[0], buffers[0], CL_TRUE, 0, size, received, 0, NULL, NULL));
}

static void write_image(void) {
    check(api->clEnqueueWriteImage(queues[0], image, CL_TRUE, (size_t[3]){0}, region, 0, 0, sent, 0, NULL, NULL));
}

static void read_image(void) {
    check(api->clEnqueueReadImage(queues[0], image, CL_TRUE, (size_t[3]){0}, region, 0, 0, received, 0, NULL, NULL));
}

static void both_ways_at_once(void) {
    check(api->clEnqueueReadBuffer(queues[0], buffers[0], CL_FALSE, 0, size, received, 0, NULL, NULL));
    check(api->clEnqueueWriteBuffer(queues[1], buffers[1], CL_FALSE, 0, size, sent, 0, NULL, NULL));
    check(clFinish(queues[1]));
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double time_of(const cl_icd_dispatch *calls, unsigned char *const pair[2], void (*work)(void)) {
    api = calls, sent = pair[0], received = pair[1];
    const double began = microseconds();
    work();
    check(clFinish(queues[0]));
    return microseconds() - began;
}

static double time_on_new_memory(const cl_icd_dispatch *calls, void (*work)(void)) {
    unsigned char *memory = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    check(memory == MAP_FAILED ? CL_OUT_OF_HOST_MEMORY : CL_SUCCESS);
    memcpy(memory, pageable[0], size);
    const double time = time_of(calls, (unsigned char *[]){memory, memory + size}, work);
    munmap(memory, 2 * size);
    return time;
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int rounds(void) {
    const size_t fitting = 2 * most / size;
    return fitting < 15 ? 15 : fitting > MOST_ROUNDS ? MOST_ROUNDS : (int)fitting;
}

/* The median times of the work through the loader on pageable memory, and in the driver on `other`. */
static void time_in_turns(unsigned char *const other[2], void (*work)(void), double medians[2]) {
    double times[2][MOST_ROUNDS];
    for (int round = 0; round < rounds(); round++) {
        times[0][round] = time_of(&LOADER, pageable, work);
        times[1][round] = time_of(&DRIVER, other, work);
    }
    for (int i = 0; i < 2; i++) {
        qsort(times[i], rounds(), sizeof(double), compare);
        medians[i] = times[i][rounds() / 2];
    }
}

static void print_row(const char *name, void (*work)(void)) {
    /* For new memory a mean shows what a median would hide: a cost that only some calls pay. */
    double medians[2], means[2] = {0, 0};
    time_in_turns(pinned, work, medians);
    const int count = size < 64 * MIB ? rounds() : 4;
    for (int round = 0; round < 2 * count; round++) {
        means[round % 2] += time_on_new_memory(round % 2 ? &DRIVER : &LOADER, work) / count;
    }
    printf("%-14s %9zu %12.1f %12.1f %12.1f %12.1f\n", name, size >> 10, medians[0], medians[1], means[0], means[1]);
}

/* A whole program whose memory never recurs, through the loader and past it in turns. */
static void print_loop_on_new_memory(void) {
    double sums[2] = {0, 0};
    for (int round = 0; round < 2000; round++) {
        const double began = microseconds();
        time_on_new_memory(round % 2 ? &DRIVER : &LOADER, round / 2 % 2 ? read_buffer : write_buffer);
        sums[round % 2] += microseconds() - began;
    }
    printf("mapping, filling, moving and unmapping %zu KiB runs at %.2f times the speed\n", size >> 10, sums[1] / sums[0]);
}

/* What the loader and its layers add to the work. */
static double overhead(void (*work)(void)) {
    double medians[2];
    time_in_turns(pageable, work, medians);
    return medians[0] - medians[1];
}

static void time_both(const char *up, void (*upload)(void), const char *down, void (*download)(void)) {
    for (size_t i = 0; i < size; i++) pageable[0][i] = pinned[0][i] = (unsigned char)((i + size) * 2654435761u >> 24);
    print_row(up, upload);
    print_row(down, download);
    if (memcmp(pageable[0], pageable[1], size) == 0 && memcmp(pinned[0], pinned[1], size) == 0) return;
    fprintf(stderr, "the bytes that came back are wrong\n");
    exit(EXIT_FAILURE);
}

/* The driver refuses these at once, so they show what the layer itself costs. */
static void a_thousand_calls(void) {
    for (int i = 0; i < 1000; i++) api->clEnqueueReadBuffer(queues[0], buffers[0], CL_TRUE, 0, 1, NULL, 0, NULL, NULL);
}

int main(int argc, char **argv) {
    most = (argc > 1 && atoi(argv[1]) > 4 ? (size_t)atoi(argv[1]) : 384) * MIB;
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
        cl_mem on_host = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, most, NULL, &code);
        check(code);
        pinned[i] = clEnqueueMapBuffer(queues[i], on_host, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, most, 0, NULL, NULL, &code);
        check(code);
        pageable[i] = calloc(most, 1);
        if (!pageable[i]) return EXIT_FAILURE;
    }

    region[1] = most / MIB * 1000000 / (region[0] * 16);
    const cl_image_desc shape = {.image_type = CL_MEM_OBJECT_IMAGE2D, .image_width = region[0], .image_height = region[1]};
    image = clCreateImage(context, CL_MEM_READ_WRITE, &(cl_image_format){CL_RGBA, CL_FLOAT}, &shape, NULL, &code);
    check(code);

    /* Drivers and layers start what they need at the first long calls. */
    size = most < 64 * MIB ? most : 64 * MIB;
    for (int i = 0; i < 4; i++) time_on_new_memory(&LOADER, i % 2 ? read_buffer : write_buffer);

    /* The short calls come first, since a pin of the longer ranges would serve them too. */
    printf("%-14s %9s %12s %12s %12s %12s\n", "microseconds", "KiB", "same", "pinned", "new", "new, driver");
    for (size = 4 << 10; size <= most; size *= 4) time_both("up", write_buffer, "down", read_buffer);
    for (size = 5 * MIB / 2; size <= most; size *= 8) print_row("not blocking", both_ways_at_once);
    size = region[0] * region[1] * 16;
    time_both("image up", write_image, "image down", read_image);
    for (size = 256 << 10; size <= most; size *= 32) {
        printf("the loader adds %.2f us to a read of %zu KiB\n", overhead(read_buffer), size >> 10);
    }
    for (size = 64 << 10; size <= most / 256; size *= 4) print_loop_on_new_memory();
    size = 1;
    printf("the loader adds %.0f ns to a call that the driver refuses\n", overhead(a_thousand_calls));
    return EXIT_SUCCESS;
}
