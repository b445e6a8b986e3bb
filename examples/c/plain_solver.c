/* A heat solver in plain OpenCL that knows nothing of clferry. Its grid is a ring, cut between two contexts, and at
 * each step the halos go through host memory without blocking.
 *
 *     cc -O2 plain_solver.c -lOpenCL -o solver
 *     ./solver 1024                    halos of 1024 KiB, in memory from malloc
 *     ./solver 1024 --pinned           the same, in memory that it has pinned by hand
 *     clferry run -- ./solver 1024
 *
 * A number after the first is the count of steps. It takes the first two GPUs, or one twice, or else any devices.
 */
#define _POSIX_C_SOURCE 200112L
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The rows of each half. Few rows make the halos most of a step. */
#define ROWS 8

static const char *SOURCE =
    "#pragma OPENCL FP_CONTRACT OFF\n"
    "kernel void diffuse(global const float *now, global float *next) {\n"
    "    size_t width = get_global_size(0), x = get_global_id(0), row = (get_global_id(1) + 1) * width;\n"
    "    float along = now[row + (x ? x : width) - 1] + now[row + (x + 1 < width ? x + 1 : 0)];\n"
    "    float across = now[row + x - width] + now[row + x + width];\n"
    "    next[row + x] = 0.996f * now[row + x] + 0.001f * (along + across);\n"
    "}\n";

/* Some rows of the grid, with a halo row before them and one after. */
struct part {
    size_t rows;
    cl_context context;
    cl_command_queue queue;
    cl_kernel kernel;
    /* These take turns from step to step. So do the edges, which lets a step's writes overlap the next one's reads. */
    cl_mem cells[2];
    /* For each turn, the first and the last row on their way to the other half. */
    float *edges[2][2];
};

static size_t width, row_size;

static void check(cl_int code) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL gave the error %d\n", code);
    exit(EXIT_FAILURE);
}

static float *allocate(size_t rows) {
    float *memory = malloc(rows * row_size);
    check(memory ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY);
    return memory;
}

static float *allocate_pinned_row(const struct part *part) {
    void *row;
    cl_int code;
    check(posix_memalign(&row, 4096, row_size) == 0 ? CL_SUCCESS : CL_OUT_OF_HOST_MEMORY);
    cl_mem buffer = clCreateBuffer(part->context, CL_MEM_USE_HOST_PTR, row_size, row, &code);
    check(code);
    clEnqueueMapBuffer(part->queue, buffer, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, row_size, 0, NULL, NULL, &code);
    check(code);
    return row;
}

static void find_devices(cl_device_id devices[2]) {
    cl_platform_id platforms[16];
    cl_uint platform_count, found = 0;
    check(clGetPlatformIDs(16, platforms, &platform_count));
    for (cl_uint i = 0; i < platform_count && i < 16 && found < 2; i++) {
        cl_uint gpus;
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_GPU, 2 - found, devices + found, &gpus) == CL_SUCCESS) found += gpus;
    }
    if (found == 0) check(clGetDeviceIDs(platforms[0], CL_DEVICE_TYPE_ALL, 2, devices, &found));
    if (found == 1) devices[1] = devices[0];
}

/* The part of the ring that begins at row `first`. */
static struct part make_part(cl_device_id device, size_t first, size_t rows) {
    struct part part = {.rows = rows};
    cl_int code;
    part.context = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    check(code);
    part.queue = clCreateCommandQueue(part.context, device, 0, &code);
    check(code);
    cl_program program = clCreateProgramWithSource(part.context, 1, &SOURCE, NULL, &code);
    check(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    part.kernel = clCreateKernel(program, "diffuse", &code);
    check(code);

    float *start = allocate(rows + 2);
    for (size_t i = 0; i < (rows + 2) * width; i++) {
        const size_t cell = (i + (first + 2 * ROWS - 1) * width) % (2 * ROWS * width);
        start[i] = (float)(cell * 2654435761u % 1009);
    }
    for (int turn = 0; turn < 2; turn++) {
        part.cells[turn] = clCreateBuffer(part.context, CL_MEM_COPY_HOST_PTR, (rows + 2) * row_size, start, &code);
        check(code);
    }
    free(start);
    return part;
}

/* Computes `cells[turn]` from the other buffer. */
static void diffuse(const struct part *part, int turn) {
    check(clSetKernelArg(part->kernel, 0, sizeof(cl_mem), &part->cells[!turn]));
    check(clSetKernelArg(part->kernel, 1, sizeof(cl_mem), &part->cells[turn]));
    check(clEnqueueNDRangeKernel(part->queue, part->kernel, 2, NULL, (size_t[]){width, part->rows}, NULL, 0, NULL, NULL));
}

static void step_halves(const struct part halves[2], int turn) {
    const size_t edge_rows[2] = {1, ROWS}, halo_rows[2] = {ROWS + 1, 0};
    for (const struct part *half = halves; half < halves + 2; half++) {
        diffuse(half, turn);
        for (int edge = 0; edge < 2; edge++) {
            check(clEnqueueReadBuffer(half->queue, half->cells[turn], CL_FALSE, edge_rows[edge] * row_size, row_size,
                                      half->edges[turn][edge], 0, NULL, NULL));
        }
        check(clFlush(half->queue));
    }
    for (int i = 0; i < 2; i++) check(clFinish(halves[i].queue));
    for (int i = 0; i < 2; i++) {
        for (int edge = 0; edge < 2; edge++) {
            check(clEnqueueWriteBuffer(halves[i].queue, halves[i].cells[turn], CL_FALSE, halo_rows[edge] * row_size,
                                       row_size, halves[!i].edges[turn][edge], 0, NULL, NULL));
        }
    }
}

/* The whole ring is its own neighbour. */
static void step_whole(const struct part *whole, int turn) {
    const cl_mem cells = whole->cells[turn];
    diffuse(whole, turn);
    check(clEnqueueCopyBuffer(whole->queue, cells, cells, row_size, (whole->rows + 1) * row_size, row_size, 0, NULL, NULL));
    check(clEnqueueCopyBuffer(whole->queue, cells, cells, whole->rows * row_size, 0, row_size, 0, NULL, NULL));
}

static void download(const struct part *part, int turn, float *to) {
    check(clEnqueueReadBuffer(part->queue, part->cells[turn], CL_TRUE, row_size, part->rows * row_size, to, 0, NULL, NULL));
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv) {
    const int is_pinned = strcmp(argv[argc - 1], "--pinned") == 0, numbers = argc - 1 - is_pinned;
    const int kib = numbers > 0 ? atoi(argv[1]) : 1024, steps = numbers > 1 ? atoi(argv[2]) : 2000;
    if (numbers > 2 || kib < 1 || steps < 2) {
        fprintf(stderr, "usage: %s [KIB_IN_A_HALO [STEPS]] [--pinned]\n", argv[0]);
        return EXIT_FAILURE;
    }
    row_size = (size_t)kib << 10, width = row_size / sizeof(float);
    cl_device_id devices[2];
    find_devices(devices);
    struct part halves[2];
    for (int i = 0; i < 2; i++) {
        halves[i] = make_part(devices[i], i * ROWS, ROWS);
        for (int j = 0; j < 4; j++) halves[i].edges[j / 2][j % 2] = is_pinned ? allocate_pinned_row(&halves[i]) : allocate(1);
    }

    /* The first step pays for the drivers' own start, and is left out of the times. */
    step_halves(halves, 0);
    const int warm_up = 1 + steps / 10;
    const double began = microseconds();
    for (int step = 1; step < warm_up; step++) step_halves(halves, step % 2);
    const double warm = microseconds();
    for (int step = warm_up; step < steps; step++) step_halves(halves, step % 2);
    const double ended = microseconds();
    printf("%.1f us a step, and %.1f after the first tenth\n", (ended - began) / (steps - 1), (ended - warm) / (steps - warm_up));

    const struct part whole = make_part(devices[0], 0, 2 * ROWS);
    for (int step = 0; step < steps; step++) step_whole(&whole, step % 2);
    float *expected = allocate(2 * ROWS), *found = allocate(2 * ROWS);
    download(&whole, (steps - 1) % 2, expected);
    for (int i = 0; i < 2; i++) download(&halves[i], (steps - 1) % 2, found + i * ROWS * width);
    size_t wrong = 0;
    for (size_t i = 0; i < 2 * ROWS * width; i++) wrong += found[i] != expected[i];
    printf("%zu cells differ from those of one context\n", wrong);
    free(expected), free(found);
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
