// Heat flows on a torus that is cut among the ranks, in CUDA memory. The halos travel while a kernel computes the
// interior. Each rank checks its block against a run of the whole grid on the host.
//
//     nvcc -ccbin mpicxx mpi_stencil.cu $(pkg-config --cflags --libs clferry-mpi) && mpiexec -n 2 ./a.out [STEPS]
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int NX = 96, NY = 70, NZ = 50;

#define CHECK(call) check(call, #call)

static void check(int code, const char *call) {
    if (code == 0) return;
    std::fprintf(stderr, "%s gave %d: %s\n", call, code, clferry_last_error());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

// A block's own cells along each axis, and the distance between its rows and between its slices.
struct Shape {
    int nx, ny, nz, row, slice;

    __host__ __device__ int at(int x, int y, int z) const { return x + 1 + (y + 1) * row + (z + 1) * slice; }
};

// It only adds, and scales by powers of two, so the host and the GPU round alike.
__host__ __device__ static float relax(float own, float west, float east, float south, float north, float below, float above) {
    return (own + own + west + east + south + north + below + above) * 0.125f;
}

// The boundary is the cells that have a ghost cell beside them, and the interior is the rest.
__global__ static void step_cells(const float *now, float *next, Shape shape, bool is_boundary) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, z = blockIdx.z;
    const bool touches_halo = x == 0 || x == shape.nx - 1 || y == 0 || y == shape.ny - 1 || z == 0 || z == shape.nz - 1;
    if (x >= shape.nx || touches_halo != is_boundary) return;
    const float *cell = now + shape.at(x, y, z);
    next[shape.at(x, y, z)] = relax(*cell, cell[-1], cell[1], cell[-shape.row], cell[shape.row], cell[-shape.slice], cell[shape.slice]);
}

static int wrapped(int x, int y, int z) { return (x + NX) % NX + ((y + NY) % NY + (z + NZ) % NZ * NY) * NX; }

static void step_on_host(std::vector<float> &world) {
    const std::vector<float> now = world;
    for (int cell = 0; cell < NX * NY * NZ; cell++) {
        const int x = cell % NX, y = cell / NX % NY, z = cell / NX / NY;
        world[cell] = relax(now[cell], now[wrapped(x - 1, y, z)], now[wrapped(x + 1, y, z)], now[wrapped(x, y - 1, z)],
                            now[wrapped(x, y + 1, z)], now[wrapped(x, y, z - 1)], now[wrapped(x, y, z + 1)]);
    }
}

int main(int argc, char **argv) {
    int rank, ranks, gpus, counts[3] = {0, 0, 0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Dims_create(ranks, 3, counts);
    const int steps = argc > 1 && std::atoi(argv[1]) > 0 ? std::atoi(argv[1]) : 20;
    cudaStream_t stream;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(rank % gpus));
    CHECK(cudaStreamCreate(&stream));

    // The code has its own cuts, and pads each row to a multiple of 32 cells.
    const size_t period[3] = {NX, NY, NZ};
    clferry_block block = {};
    for (int axis = 0, rest = rank; axis < 3; rest /= counts[axis++]) {
        const int part = rest % counts[axis], first = period[axis] * part / counts[axis];
        block.owned.origin[axis] = first;
        block.owned.size[axis] = period[axis] * (part + 1) / counts[axis] - first;
        block.wanted.origin[axis] = first - 1;
        block.wanted.size[axis] = block.owned.size[axis] + 2;
    }
    block.stored = block.wanted;
    block.stored.size[0] = (block.wanted.size[0] + 31) / 32 * 32;
    const size_t *own = block.owned.size, *stored = block.stored.size;
    const Shape shape = {int(own[0]), int(own[1]), int(own[2]), int(stored[0]), int(stored[0] * stored[1])};

    std::vector<float> world(NX * NY * NZ), found(shape.slice * stored[2]);
    const auto for_own_cells = [&](auto visit) {
        for (int cell = 0; cell < shape.nx * shape.ny * shape.nz; cell++) {
            const int x = cell % shape.nx, y = cell / shape.nx % shape.ny, z = cell / shape.nx / shape.ny;
            const cl_long *first = block.owned.origin;
            visit(found[shape.at(x, y, z)], world[wrapped(first[0] + x, first[1] + y, first[2] + z)]);
        }
    };
    for (size_t cell = 0; cell < world.size(); cell++) world[cell] = cell * cell % 1009;
    for_own_cells([](float &in_block, float in_world) { in_block = in_world; });

    // The two generations take turns, so each has an exchange that is described once.
    clferry_engine *ferry;
    clferry_comm *comm;
    clferry_exchange *halos[2];
    float *cells[2];
    CHECK(clferry_create(&ferry));
    CHECK(clferry_comm_create(ferry, MPI_COMM_WORLD, &comm));
    for (int i = 0; i < 2; i++) {
        CHECK(cudaMalloc(&cells[i], found.size() * sizeof(float)));
        block.place = {reinterpret_cast<cl_command_queue>(stream), CLFERRY_CUDA, cells[i], 0};
        CHECK(clferry_exchange_create(ferry, &halos[i]));
        CHECK(clferry_exchange_add_rank_blocks(halos[i], comm, &block, 1, sizeof(float), period, CL_FALSE, 0));
    }
    CHECK(cudaMemcpyAsync(cells[0], found.data(), found.size() * sizeof(float), cudaMemcpyHostToDevice, stream));

    const dim3 blocks((shape.nx + 127) / 128, shape.ny, shape.nz);
    for (int step = 0; step < steps; step++) {
        const int now = step % 2;
        CHECK(clferry_exchange_start(halos[now]));
        step_cells<<<blocks, 128, 0, stream>>>(cells[now], cells[1 - now], shape, false);
        CHECK(clferry_exchange_join(halos[now]));
        step_cells<<<blocks, 128, 0, stream>>>(cells[now], cells[1 - now], shape, true);
    }
    for (clferry_exchange *exchange : halos) CHECK(clferry_exchange_wait(exchange));
    CHECK(cudaMemcpyAsync(found.data(), cells[steps % 2], found.size() * sizeof(float), cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));

    int wrong = 0;
    for (int step = 0; step < steps; step++) step_on_host(world);
    for_own_cells([&](float in_block, float in_world) { wrong += in_block != in_world; });
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) std::printf("%d cells are wrong on %d x %d x %d ranks\n", wrong, counts[0], counts[1], counts[2]);

    for (clferry_exchange *exchange : halos) clferry_exchange_destroy(exchange);
    clferry_comm_destroy(comm);
    clferry_destroy(ferry);
    MPI_Finalize();
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
