/* A nine-point stencil on a torus that is cut among the ranks of a Cartesian communicator. Each rank
 * checks its block against a run of the whole grid on the host.
 *
 *     mpicc mpi_stencil.c $(pkg-config --cflags --libs clferry-mpi) && mpiexec -n 4 ./a.out [STEPS]
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 203, HEIGHT = 101 };

#define CHECK(call) check(call, #call)

static const char *SOURCE =
    "kernel void step_cells(global const uint *now, global uint *next) {"
    "    size_t pitch = get_global_size(0) + 2, corner = get_global_id(1) * pitch + get_global_id(0);"
    "    uint sum = 0;"
    "    for (uint i = 0; i < 9; i++) sum += (i + 1) * now[corner + i / 3 * pitch + i % 3];"
    "    next[corner + pitch + 1] = sum;"
    "}";

static cl_uint world[2][HEIGHT][WIDTH], found[HEIGHT][WIDTH];

static void check(cl_int code, const char *call) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "%s gave %d: %s\n", call, code, clferry_last_error());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void step_on_host(int from) {
    for (int cell = 0; cell < HEIGHT * WIDTH; cell++) {
        const int y = cell / WIDTH + HEIGHT - 1, x = cell % WIDTH + WIDTH - 1;
        cl_uint sum = 0;
        for (int i = 0; i < 9; i++) sum += (i + 1) * world[from][(y + i / 3) % HEIGHT][(x + i % 3) % WIDTH];
        world[1 - from][cell / WIDTH][cell % WIDTH] = sum;
    }
}

/* The ranks take the first platform's devices in turn. */
static cl_device_id device_for(int rank) {
    cl_platform_id platform;
    cl_device_id devices[16];
    cl_uint count;
    CHECK(clGetPlatformIDs(1, &platform, NULL));
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 16, devices, &count));
    return devices[rank % (count < 16 ? count : 16)];
}

int main(int argc, char **argv) {
    int rank, ranks, counts[2] = {0, 0};
    MPI_Comm torus;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Dims_create(ranks, 2, counts);
    MPI_Cart_create(MPI_COMM_WORLD, 2, counts, (int[]){1, 1}, 1, &torus);
    MPI_Comm_rank(torus, &rank);
    const int steps = argc > 1 && atoi(argv[1]) > 0 ? atoi(argv[1]) : 20;

    clferry_engine *ferry;
    clferry_comm *comm;
    const clferry_grid grid = {.size = {WIDTH, HEIGHT}, .halo = {1, 1}, .corners = CL_TRUE};
    size_t origin[3], size[3];
    CHECK(clferry_create(&ferry));
    CHECK(clferry_comm_create(ferry, torus, &comm));
    CHECK(clferry_comm_block(comm, &grid, origin, size));

    /* A failure to make one of these shows in the first call that uses it. */
    const cl_device_id device = device_for(rank);
    const cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    const cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    const cl_program program = clCreateProgramWithSource(context, 1, &SOURCE, NULL, NULL);
    CHECK(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
    const cl_kernel kernel = clCreateKernel(program, "step_cells", NULL);

    /* The two generations take turns, so each has an exchange that is described once. */
    const size_t cell = sizeof(cl_uint), pitch = (size[0] + 2) * cell, region[] = {size[0] * cell, size[1], 1};
    clferry_rect own[2];
    clferry_exchange *halos[2];
    for (int i = 0; i < 2; i++) {
        const cl_mem cells = clCreateBuffer(context, CL_MEM_READ_WRITE, pitch * (size[1] + 2), NULL, NULL);
        own[i] = (clferry_rect){.place = {.queue = queue, .mem = cells}, .origin = {cell, 1}, .row_pitch = pitch};
        CHECK(clferry_exchange_create(ferry, &halos[i]));
        CHECK(clferry_exchange_add_rank_halos(halos[i], comm, &grid, cell, &own[i].place, 0));
    }
    for (int i = 0; i < HEIGHT * WIDTH; i++) world[0][i / WIDTH][i % WIDTH] = (cl_uint)i * i;
    clferry_rect on_host = {.place = {.host = world[0]}, .origin = {origin[0] * cell, origin[1]}, .row_pitch = WIDTH * cell};
    CHECK(clferry_copy_rect(ferry, &on_host, &own[0], region));

    for (int step = 0; step < steps; step++) {
        CHECK(clferry_exchange_start(halos[step % 2]));
        CHECK(clferry_exchange_join(halos[step % 2]));
        for (int i = 0; i < 2; i++) CHECK(clSetKernelArg(kernel, i, sizeof(cl_mem), &own[(step + i) % 2].place.mem));
        CHECK(clEnqueueNDRangeKernel(queue, kernel, 2, NULL, size, NULL, 0, NULL, NULL));
        step_on_host(step % 2);
    }

    for (int i = 0; i < 2; i++) CHECK(clferry_exchange_wait(halos[i]));
    const char *route = clferry_last_route();
    cl_uint wrong = 0;
    on_host.place.host = found;
    CHECK(clferry_copy_rect(ferry, &own[steps % 2], &on_host, region));
    for (size_t y = origin[1]; y < origin[1] + size[1]; y++) {
        for (size_t x = origin[0]; x < origin[0] + size[0]; x++) wrong += found[y][x] != world[steps % 2][y][x];
    }
    const clferry_place total = {.host = &wrong};
    CHECK(clferry_comm_all_reduce(comm, &total, &total, 1, CLFERRY_UINT32, CLFERRY_SUM));
    if (rank == 0) printf("%u cells are wrong on %d x %d ranks; the halos went by %s\n", wrong, counts[0], counts[1], route);

    for (int i = 0; i < 2; i++) clferry_exchange_destroy(halos[i]);
    clferry_comm_destroy(comm);
    clferry_destroy(ferry);
    MPI_Finalize();
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
