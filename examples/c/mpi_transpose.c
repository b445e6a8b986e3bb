/* The transposes of a 3D FFT. A grid that is cut among the ranks into pencils along x becomes pencils along y, and
 * then along z. Each rank checks every cell of its last pencil.
 *
 *     mpicc mpi_transpose.c $(pkg-config --cflags --libs clferry-mpi) && mpiexec -n 4 ./a.out
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) check(call, #call)

static const size_t GRID[3] = {61, 50, 47};

static void check(cl_int code, const char *call) {
    if (code == CL_SUCCESS) return;
    fprintf(stderr, "%s gave %d: %s\n", call, code, clferry_last_error());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

/* A rank's pencil holds all cells along `whole`. The two other axes are cut into `counts` parts. */
static clferry_box pencil(int whole, int rank, const int counts[2]) {
    const int parts[2] = {rank % counts[0], rank / counts[0]};
    clferry_box box = {{0}, {GRID[0], GRID[1], GRID[2]}};
    for (int axis = 0, cut = 0; axis < 3; axis++) {
        if (axis == whole) continue;
        box.origin[axis] = GRID[axis] * parts[cut] / counts[cut];
        box.size[axis] = GRID[axis] * (parts[cut] + 1) / counts[cut] - box.origin[axis];
        cut++;
    }
    return box;
}

static size_t cells_in(clferry_box box) { return box.size[0] * box.size[1] * box.size[2]; }

/* Each cell holds its own number in the whole grid. */
static float value(clferry_box box, size_t cell) {
    const size_t x = cell % box.size[0], y = cell / box.size[0] % box.size[1], z = cell / box.size[0] / box.size[1];
    return (float)(box.origin[0] + x + GRID[0] * (box.origin[1] + y + GRID[1] * (box.origin[2] + z)));
}

/* The ranks take the first platform's devices in turn. */
static cl_command_queue queue_for(int rank) {
    cl_platform_id platform;
    cl_device_id devices[16];
    cl_uint count;
    CHECK(clGetPlatformIDs(1, &platform, NULL));
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 16, devices, &count));
    const cl_device_id device = devices[rank % (count < 16 ? count : 16)];
    return clCreateCommandQueue(clCreateContext(NULL, 1, &device, NULL, NULL, NULL), device, 0, NULL);
}

int main(int argc, char **argv) {
    int rank, ranks, counts[2] = {0, 0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Dims_create(ranks, 2, counts);

    clferry_engine *ferry;
    clferry_comm *comm;
    const cl_command_queue queue = queue_for(rank);
    CHECK(clferry_create(&ferry));
    CHECK(clferry_comm_create(ferry, MPI_COMM_WORLD, &comm));
    clferry_box boxes[3];
    clferry_place pencils[3];
    for (int axis = 0; axis < 3; axis++) {
        boxes[axis] = pencil(axis, rank, counts);
        pencils[axis] = (clferry_place){.queue = queue};
        CHECK(clferry_alloc(ferry, queue, cells_in(boxes[axis]) * sizeof(float), NULL, &pencils[axis].mem));
    }

    /* One pencil only owns its cells and the next only wants its own. No rank needs to know the others' cuts. */
    clferry_exchange *transposes[2];
    for (int from = 0; from < 2; from++) {
        const clferry_block blocks[] = {
            {.place = pencils[from], .stored = boxes[from], .owned = boxes[from]},
            {.place = pencils[from + 1], .stored = boxes[from + 1], .wanted = boxes[from + 1]},
        };
        CHECK(clferry_exchange_create(ferry, &transposes[from]));
        CHECK(clferry_exchange_add_rank_blocks(transposes[from], comm, blocks, 2, sizeof(float), NULL, CL_FALSE, 0));
    }

    float *cells = malloc((cells_in(boxes[0]) + cells_in(boxes[2])) * sizeof(float));
    if (!cells) return MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    for (size_t cell = 0; cell < cells_in(boxes[0]); cell++) cells[cell] = value(boxes[0], cell);
    CHECK(clferry_write(ferry, cells, queue, pencils[0].mem, 0, cells_in(boxes[0]) * sizeof(float)));
    /* An FFT along the pencil would be enqueued before each of these. */
    for (int from = 0; from < 2; from++) CHECK(clferry_exchange_run(transposes[from]));
    const char *route = clferry_last_route();
    CHECK(clferry_read(ferry, queue, pencils[2].mem, 0, cells, cells_in(boxes[2]) * sizeof(float)));

    int wrong = 0;
    for (size_t cell = 0; cell < cells_in(boxes[2]); cell++) wrong += cells[cell] != value(boxes[2], cell);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d cells are wrong on %d x %d ranks; the pencils went by %s\n", wrong, counts[0], counts[1], route);

    free(cells);
    for (int from = 0; from < 2; from++) clferry_exchange_destroy(transposes[from]);
    for (int axis = 0; axis < 3; axis++) clReleaseMemObject(pencils[axis].mem);
    clferry_comm_destroy(comm);
    clferry_destroy(ferry);
    MPI_Finalize();
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
