/* Conway's Game of Life on a torus that is cut into 2 x 2 blocks, each in a context of its own.
 * At every step the halos travel while the blocks' interiors are computed.
 *
 *     cc stencil.c $(pkg-config --cflags --libs clferry) && ./a.out [DEVICE...]
 *
 * The blocks are dealt out among the devices, which are indices from `clferry devices`.
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 301, HEIGHT = 200, BLOCKS = 4, STEPS = 20 };

static const clferry_grid GRID = {
    .size = {WIDTH, HEIGHT}, .blocks = {2, 2}, .halo = {1, 1}, .periodic = {1, 1}, .corners = 1};

/* One launch computes either the cells that touch the halo, or all the others. */
static const char *SOURCE =
    "kernel void live(global const uchar *now, global uchar *next, int at_edge) {"
    "    int x = get_global_id(0), y = get_global_id(1), sum = 0;"
    "    int width = get_global_size(0), height = get_global_size(1), pitch = width + 2;"
    "    if (at_edge != (x == 0 || y == 0 || x == width - 1 || y == height - 1)) return;"
    "    for (int i = 0; i < 9; i++) sum += now[(y + i / 3) * pitch + x + i % 3];"
    "    int own = (y + 1) * pitch + x + 1;"
    "    next[own] = sum == 3 || (sum == 4 && now[own]);"
    "}";

typedef struct {
    cl_command_queue queue;
    cl_kernel kernel;
    cl_mem cells[2]; /* the generations of even and of odd steps, with their halos */
    size_t origin[3], size[3];
} block;

static unsigned char world[2][HEIGHT][WIDTH], found[HEIGHT][WIDTH];

#define CHECK(call) check(call, #call)
static void check(cl_int code, const char *call) {
    if (code != CL_SUCCESS) {
        fprintf(stderr, "%s gave %d. %s\n", call, code, clferry_last_error());
        exit(EXIT_FAILURE);
    }
}

static cl_device_id device_at(const char *index) {
    cl_platform_id platforms[16];
    cl_uint platform_count = 0;
    char *end;
    unsigned long left = strtoul(index, &end, 10);
    CHECK(clGetPlatformIDs(16, platforms, &platform_count));
    for (cl_uint i = 0; i < platform_count && i < 16 && end != index && !*end; i++) {
        cl_device_id devices[64];
        cl_uint count = 0;
        clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 64, devices, &count);
        if (left < count && left < 64) return devices[left];
        left -= count;
    }
    fprintf(stderr, "'%s' is no index that `clferry devices` lists\n", index);
    exit(EXIT_FAILURE);
}

static void set_up(block *own, size_t number, cl_device_id device) {
    cl_int code;
    CHECK(clferry_grid_block(&GRID, number, own->origin, own->size));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    CHECK(code);
    own->queue = clCreateCommandQueue(context, device, 0, &code);
    CHECK(code);
    for (int i = 0; i < 2; i++) {
        own->cells[i] = clCreateBuffer(context, 0, (own->size[0] + 2) * (own->size[1] + 2), NULL, &code);
        CHECK(code);
    }
    cl_program program = clCreateProgramWithSource(context, 1, &SOURCE, NULL, &code);
    CHECK(clBuildProgram(program, 1, &device, "", NULL, NULL));
    own->kernel = clCreateKernel(program, "live", &code);
    CHECK(code);
    clReleaseProgram(program);
    clReleaseContext(context);
}

/* Copies a block's own cells to their place in a whole world on the host, or from there. */
static void copy_cells(clferry_engine *ferry, const block *own, int step, void *whole, int to_host) {
    const clferry_rect device = {{own->queue, own->cells[step % 2], NULL, 0}, {1, 1, 0}, own->size[0] + 2, 0};
    const clferry_rect host = {{NULL, NULL, whole, 0}, {own->origin[0], own->origin[1], 0}, WIDTH, 0};
    CHECK(clferry_copy_rect(ferry, to_host ? &device : &host, to_host ? &host : &device, own->size));
}

static void compute(const block *blocks, int step, cl_int at_edge) {
    for (const block *own = blocks; own < blocks + BLOCKS; own++) {
        CHECK(clSetKernelArg(own->kernel, 0, sizeof(cl_mem), &own->cells[step % 2]));
        CHECK(clSetKernelArg(own->kernel, 1, sizeof(cl_mem), &own->cells[1 - step % 2]));
        CHECK(clSetKernelArg(own->kernel, 2, sizeof at_edge, &at_edge));
        CHECK(clEnqueueNDRangeKernel(own->queue, own->kernel, 2, NULL, own->size, NULL, 0, NULL, NULL));
        CHECK(clFlush(own->queue));
    }
}

static void step_on_host(int step) {
    for (int y = 0; y < HEIGHT; y++) {
        for (int x = 0; x < WIDTH; x++) {
            int sum = 0;
            for (int i = 0; i < 9; i++) {
                sum += world[step % 2][(y + HEIGHT - 1 + i / 3) % HEIGHT][(x + WIDTH - 1 + i % 3) % WIDTH];
            }
            world[1 - step % 2][y][x] = sum == 3 || (sum == 4 && world[step % 2][y][x]);
        }
    }
}

int main(int argc, char **argv) {
    block blocks[BLOCKS];
    clferry_engine *ferry;
    CHECK(clferry_create(&ferry));
    for (int i = 0; i < WIDTH * HEIGHT; i++) world[0][i / WIDTH][i % WIDTH] = rand() % 3 == 0;
    for (int i = 0; i < BLOCKS; i++) {
        set_up(&blocks[i], i, device_at(argc > 1 ? argv[1 + i % (argc - 1)] : "0"));
        copy_cells(ferry, &blocks[i], 0, world[0], 0);
    }

    /* The two generations take turns, so each has an exchange that is described once. */
    clferry_exchange *halos[2];
    for (int generation = 0; generation < 2; generation++) {
        clferry_place places[BLOCKS];
        for (int i = 0; i < BLOCKS; i++) {
            places[i] = (clferry_place){.queue = blocks[i].queue, .mem = blocks[i].cells[generation]};
        }
        CHECK(clferry_exchange_create(ferry, &halos[generation]));
        CHECK(clferry_exchange_add_halos(halos[generation], &GRID, sizeof(cl_uchar), places));
    }

    for (int step = 0; step < STEPS; step++) {
        CHECK(clferry_exchange_start(halos[step % 2]));
        compute(blocks, step, CL_FALSE);
        CHECK(clferry_exchange_join(halos[step % 2]));
        compute(blocks, step, CL_TRUE);
    }

    /* A join leaves its last writes queued. These calls wait for them, and tell how they ended. */
    for (int generation = 0; generation < 2; generation++) CHECK(clferry_exchange_wait(halos[generation]));

    const char *route;
    size_t bytes;
    double seconds;
    CHECK(clferry_exchange_report(halos[1], &route, &bytes, &seconds));
    printf("a step's halos are %zu bytes, and went by %s in %.0f us\n", bytes, route, seconds * 1e6);
    for (int generation = 0; generation < 2; generation++) clferry_exchange_destroy(halos[generation]);
    for (block *own = blocks; own < blocks + BLOCKS; own++) {
        copy_cells(ferry, own, STEPS, found, 1);
        clReleaseKernel(own->kernel);
        clReleaseMemObject(own->cells[0]);
        clReleaseMemObject(own->cells[1]);
        clReleaseCommandQueue(own->queue);
    }
    clferry_destroy(ferry);

    for (int step = 0; step < STEPS; step++) step_on_host(step);
    int is_right = memcmp(found, world[STEPS % 2], sizeof found) == 0;
    printf("after %d steps the world %s the host's\n", STEPS, is_right ? "equals" : "DIFFERS FROM");
    return is_right ? EXIT_SUCCESS : EXIT_FAILURE;
}
