/* The rows for a cube of cells on CUDA memory: the step of a stencil code, and a transpose. */
#include <stdio.h>

#include "bench.h"

/* A round has this many steps. It is even, so that the result lies in the source again. */
enum { STEPS = 40 };

static const device *own;
static clferry_comm *comm;
static clferry_exchange *exchanges[2];
/* The cube's edge, and the axis along which it is cut in two and wraps around. */
static cl_uint edge, cut;
/* This rank's own cells along each axis, and the distance between neighbours there. */
static cl_uint cells[3], steps[3];
/* A hash of the cells after the first way's steps, or 0 before those. */
static cl_ulong first_result;

/* The longest edge, up to 512, with which a rank's half of the cube has at most `most` bytes. */
static size_t longest_edge(size_t most) {
    size_t found = 512;
    while (2 * found * found * found > most) found /= 2;
    return found;
}

static size_t array_size(size_t of_edge) { return 4 * (of_edge / 2 + 2) * (of_edge + 2) * (of_edge + 2); }

static size_t faces_size(size_t of_edge) { return 2 * 4 * (of_edge + 2) * (of_edge + 2); }

/* The packed faces lie behind the array. */
size_t room_for_grids(size_t most) { return array_size(longest_edge(most)) + faces_size(longest_edge(most)); }

static void step_cells(int now) {
    void *from = own->ends[now].host, *to = own->ends[1 - now].host;
    launch("stencil", (size_t)cells[0] * cells[1] * cells[2], (void *[]){&from, &to, &cells[0], &cells[1], &cells[2]});
}

/* Packs the outermost own faces behind the source, or unpacks the ghost faces from behind the destination. */
static void move_faces(int now, cl_uint unpack) {
    void *array = own->ends[now].host, *packed = (char *)own->ends[unpack].host + array_size(edge);
    cl_uint column_step = steps[cut == 0 ? 1 : 0], row_step = steps[cut == 2 ? 1 : 2];
    /* The neighbour's first face goes behind this rank's last, and its last face before this rank's first. */
    cl_uint first = column_step + row_step + (unpack ? cells[cut] + 1 : 1) * steps[cut];
    cl_uint apart = (unpack ? -(cells[cut] + 1) : cells[cut] - 1) * steps[cut];
    launch("move_faces", 2 * edge * edge, (void *[]){&array, &packed, &unpack, &edge, &first, &apart, &column_step, &row_step});
}

/* The host waits only for the read. The write, the unpacking and the next step queue up behind each other. */
static void steps_by_hand(void) {
    const size_t at = array_size(edge), size = 2 * 4 * edge * edge;
    for (int step = 0; step < STEPS; step++) {
        move_faces(step % 2, 0);
        own->read(SOURCE, at, size), own->finish();
        MPI_Sendrecv(own->pinned[SOURCE] + at / 4, (int)size, MPI_BYTE, peer, 0, own->pinned[DESTINATION] + at / 4, (int)size,
                     MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        own->write(DESTINATION, at, size);
        move_faces(step % 2, 1);
        step_cells(step % 2);
    }
    own->finish();
}

static void steps_by_mpi(void) {
    const size_t at = array_size(edge), size = 2 * 4 * edge * edge;
    for (int step = 0; step < STEPS; step++) {
        move_faces(step % 2, 0), own->finish();
        MPI_Sendrecv((char *)own->ends[SOURCE].host + at, (int)size, MPI_BYTE, peer, 0, (char *)own->ends[DESTINATION].host + at,
                     (int)size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        move_faces(step % 2, 1);
        step_cells(step % 2);
    }
    own->finish();
}

static void steps_by_clferry(void) {
    for (int step = 0; step < STEPS; step++) {
        check(clferry_exchange_start(exchanges[step % 2]));
        check(clferry_exchange_join(exchanges[step % 2]));
        step_cells(step % 2);
    }
    for (int i = 0; i < 2; i++) check(clferry_exchange_wait(exchanges[i]));
    own->finish();
}

static cl_uint value(size_t index) { return (cl_uint)index * 2654435761u; }

/* Every way must end with the same cells. */
static void verify_steps(way *work) {
    const size_t size = array_size(edge);
    for (int end = 0; end < 2; end++) {
        for (size_t i = 0; i < size / 4; i++) own->pinned[end][i] = value(i) + rank;
        own->write(end, 0, size), own->finish();
    }
    work();
    own->read(SOURCE, 0, size), own->finish();
    cl_ulong hash = 1;
    for (size_t i = 0; i < size / 4; i++) hash = (hash ^ own->pinned[SOURCE][i]) * 1099511628211u;
    if (first_result && hash != first_result) fail("two ways gave different cells");
    first_result = hash;
}

static void time_steps(clferry_engine *ferry) {
    clferry_grid grid = {.size = {edge, edge, edge}, .blocks = {1, 1, 1}, .halo = {1, 1, 1}};
    char name[32];
    grid.blocks[cut] = 2, grid.periodic[cut] = CL_TRUE;
    for (cl_uint axis = 0; axis < 3; axis++) {
        cells[axis] = axis == cut ? edge / 2 : edge;
        steps[axis] = axis == 0 ? 1 : steps[axis - 1] * (cells[axis - 1] + 2);
    }
    for (int i = 0; i < 2; i++) {
        check(clferry_exchange_create(ferry, &exchanges[i]));
        check(clferry_exchange_add_rank_halos(exchanges[i], comm, &grid, 4, &own->ends[i], 0));
    }
    first_result = 0;
    snprintf(name, sizeof name, "step on %u^3, cut in %c", edge, "xyz"[cut]);
    way *const ways[] = {steps_by_hand, steps_by_clferry, own->is_known_to_mpi ? steps_by_mpi : NULL};
    print_row(name, 4 * edge * edge, ways, verify_steps, STEPS);
    for (int i = 0; i < 2; i++) clferry_exchange_destroy(exchanges[i]);
}

/* A rank sends a quarter of the cube, and keeps another. */
static size_t quarter(void) { return (size_t)edge * edge * edge; }

static void plain_message(void) {
    check(clferry_sendrecv(comm, &own->ends[SOURCE], quarter(), peer, 0, &own->ends[DESTINATION], quarter(), peer, 0, NULL));
}

static void transpose(void) { check(clferry_exchange_run(exchanges[0])); }

/* A cell's value tells its place in the cube. The source is cut in z, and the destination in x. */
static void verify_transpose(way *work) {
    const size_t count = quarter() / 2, half = edge / 2;
    for (size_t i = 0; i < count; i++) own->pinned[SOURCE][i] = value(rank * count + i), own->pinned[DESTINATION][i] = 1;
    own->write(SOURCE, 0, 4 * count), own->write(DESTINATION, 0, 4 * count), own->finish();
    work();
    own->read(DESTINATION, 0, 4 * count), own->finish();
    for (size_t i = 0; i < (work == transpose ? count : count / 2); i++) {
        const size_t cell = work == transpose ? i / half * edge + rank * half + i % half : peer * count + i;
        if (own->pinned[DESTINATION][i] != value(cell)) fail("a wrong value arrived");
    }
}

static void time_transpose(clferry_engine *ferry) {
    const clferry_box before = {{0, 0, rank * edge / 2}, {edge, edge, edge / 2}};
    const clferry_box after = {{rank * edge / 2, 0, 0}, {edge / 2, edge, edge}};
    const clferry_block blocks[] = {
        {.place = own->ends[SOURCE], .stored = before, .owned = before},
        {.place = own->ends[DESTINATION], .stored = after, .wanted = after},
    };
    char name[32];
    check(clferry_exchange_create(ferry, &exchanges[0]));
    check(clferry_exchange_add_rank_blocks(exchanges[0], comm, blocks, 2, 4, NULL, CL_FALSE, 0));
    snprintf(name, sizeof name, "transpose of %u^3", edge);
    print_header("message, us", "clferry, us");
    print_row(name, quarter(), (way *const[]){plain_message, transpose, NULL}, verify_transpose, 1);
    clferry_exchange_destroy(exchanges[0]);
}

void time_grids(const device *on, clferry_engine *ferry, clferry_comm *over, size_t most) {
    const cl_uint longest = (cl_uint)longest_edge(most);
    own = on, comm = over;
    for (edge = longest / 4; edge < longest; edge *= 2) {
        for (cut = 0; cut < 3; cut++) time_steps(ferry);
    }
    time_transpose(ferry);
}
