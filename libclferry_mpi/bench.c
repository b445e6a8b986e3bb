/* clferry-mpi-bench: times exchanges, a long message and an all-reduce between two ranks, beside the same
 * work by hand through pinned memory. Every result is compared.
 *
 *     mpiexec -n 2 clferry-mpi-bench [MOST_MIB [FILE]]
 *
 * CLFERRY_MPI_PATH=network times the path between nodes. MOST_MIB limits the sizes; it is 256 by default.
 * With a FILE, it times a message and an exchange of those bytes, repeated to MOST_MIB, plain and compressed.
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define FACES 3
#define MAX_ROUNDS 31

static int rank, peer;
/* The second belongs to an engine that compresses. */
static clferry_comm *comm, *compressing;
static clferry_exchange *exchange, *compressed_exchange;
static cl_command_queue queue;
/* The source and the destination, each on the device and in pinned memory. */
static cl_mem buffers[2];
static cl_uint *pinned[2];
/* Of a face, a message or a reduction. */
static size_t size;
/* The part of the latest exchange by hand that it spent in MPI. No overlap with the device can hide that. */
static double seconds_in_mpi;
/* The file's bytes, or NULL. */
static cl_uint *data;

static void fail(const char *reason) {
    fprintf(stderr, "rank %d: %s\n", rank, reason);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void check(cl_int code) {
    if (code != CL_SUCCESS) fail(*clferry_last_error() ? clferry_last_error() : "an OpenCL call failed");
}

static clferry_place place(int end, size_t offset) {
    return (clferry_place){.queue = queue, .mem = buffers[end], .offset = offset};
}

/* A gap follows each face, so that no two can be moved as one. */
static size_t face(int number) { return number * (size + 4096); }

static void exchange_by_hand(void) {
    MPI_Request requests[2 * FACES];
    for (int i = 0; i < FACES; i++) {
        MPI_Irecv(pinned[1] + face(i) / 4, (int)size, MPI_BYTE, peer, i, MPI_COMM_WORLD, &requests[i]);
        check(clEnqueueReadBuffer(queue, buffers[0], CL_FALSE, face(i), size, pinned[0] + face(i) / 4, 0, NULL, NULL));
    }
    check(clFinish(queue));
    const double began = MPI_Wtime();
    for (int i = 0; i < FACES; i++) {
        MPI_Isend(pinned[0] + face(i) / 4, (int)size, MPI_BYTE, peer, i, MPI_COMM_WORLD, &requests[FACES + i]);
    }
    MPI_Status statuses[2 * FACES];
    MPI_Waitall(2 * FACES, requests, statuses);
    seconds_in_mpi = MPI_Wtime() - began;
    for (int i = 0; i < FACES; i++) {
        check(clEnqueueWriteBuffer(queue, buffers[1], CL_FALSE, face(i), size, pinned[1] + face(i) / 4, 0, NULL, NULL));
    }
    check(clFinish(queue));
}

static void exchange_by_clferry(void) { check(clferry_exchange_run(exchange)); }

static void exchange_compressed(void) { check(clferry_exchange_run(compressed_exchange)); }

static void read_source(void) { check(clEnqueueReadBuffer(queue, buffers[0], CL_TRUE, 0, size, pinned[0], 0, NULL, NULL)); }

static void write_destination(void) {
    check(clEnqueueWriteBuffer(queue, buffers[1], CL_TRUE, 0, size, pinned[1], 0, NULL, NULL));
    check(clFinish(queue));
}

/* A message goes there, and another comes back. */
static void messages_by_hand(void) {
    for (int sender = 0; sender < 2; sender++) {
        if (sender == rank) read_source(), MPI_Send(pinned[0], (int)size, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
        else MPI_Recv(pinned[1], (int)size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), write_destination();
    }
}

static void messages_over(clferry_comm *over) {
    const clferry_place src = place(0, 0), dst = place(1, 0);
    for (int sender = 0; sender < 2; sender++) {
        check(sender == rank ? clferry_send(over, &src, size, peer, 0) : clferry_recv(over, &dst, size, peer, 0, NULL));
    }
}

static void messages_by_clferry(void) { messages_over(comm); }

static void messages_compressed(void) { messages_over(compressing); }

static void reduce_by_hand(void) {
    read_source();
    MPI_Allreduce(pinned[0], pinned[1], (int)(size / 4), MPI_UINT32_T, MPI_SUM, MPI_COMM_WORLD);
    write_destination();
}

static void reduce_by_clferry(void) {
    const clferry_place src = place(0, 0), dst = place(1, 0);
    check(clferry_comm_all_reduce(comm, &src, &dst, size / 4, CLFERRY_UINT32, CLFERRY_SUM));
}

static cl_uint value(int of_rank, size_t index, cl_uint seed) {
    return data ? data[index] : (cl_uint)(index + seed) * 2654435761u + of_rank;
}

/* Runs the work once on fresh data, and compares what has arrived. */
static void verify(void (*work)(void), int faces, int is_sum) {
    static cl_uint seed;
    const size_t span = face(faces - 1) + size;
    seed += 1000003;
    for (size_t i = 0; i < span / 4; i++) pinned[0][i] = value(rank, i, seed);
    check(clEnqueueWriteBuffer(queue, buffers[0], CL_TRUE, 0, span, pinned[0], 0, NULL, NULL));
    check(clEnqueueFillBuffer(queue, buffers[1], &seed, sizeof seed, 0, span, 0, NULL, NULL));
    check(clFinish(queue));
    work();
    check(clEnqueueReadBuffer(queue, buffers[1], CL_TRUE, 0, span, pinned[1], 0, NULL, NULL));
    for (int number = 0; number < faces; number++) {
        for (size_t i = face(number) / 4; i < (face(number) + size) / 4; i++) {
            if (pinned[1][i] != value(peer, i, seed) + (is_sum ? value(rank, i, seed) : 0)) fail("a wrong value arrived");
        }
    }
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The two ways alternate. A round's time is the slower rank's. */
static void print_row(const char *name, void (*by_hand)(void), void (*by_clferry)(void), int faces, int is_sum) {
    void (*const ways[])(void) = {by_hand, by_clferry};
    const int rounds = size > 16 * MIB ? 5 : size > 4 * MIB ? 11 : MAX_ROUNDS;
    /* By hand, by clferry, and within MPI. */
    double seconds[3][MAX_ROUNDS] = {{0}};
    for (int way = 0; way < 2; way++) verify(ways[way], faces, is_sum);
    for (int turn = 0; turn < 2 * rounds; turn++) {
        MPI_Barrier(MPI_COMM_WORLD);
        const double began = MPI_Wtime();
        ways[turn % 2]();
        seconds[turn % 2][turn / 2] = MPI_Wtime() - began;
        seconds[2][turn / 2] = seconds_in_mpi;
    }
    verify(by_clferry, faces, is_sum);
    MPI_Allreduce(MPI_IN_PLACE, seconds, 3 * MAX_ROUNDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (int way = 0; way < 3; way++) qsort(seconds[way], rounds, sizeof(double), compare);
    const double theirs = seconds[0][rounds / 2] * 1e6, ours = seconds[1][rounds / 2] * 1e6;
    if (rank != 0) return;
    printf("%-22s %9zu %11.1f %11.1f %8.2fx  %s", name, size >> 10, theirs, ours, theirs / ours,
           is_sum ? "" : clferry_last_route());
    if (faces == FACES) printf("; by hand, %.1f us are in MPI", seconds[2][rounds / 2] * 1e6);
    printf("\n");
}

static void print_header(const char *first, const char *second) {
    if (rank == 0) printf("%-22s %9s %11s %11s %9s  path\n", "work", "KiB each", first, second, "speed-up");
}

static clferry_exchange *exchange_of_faces(clferry_engine *ferry, clferry_comm *over, int faces) {
    const size_t region[] = {size, 1, 1};
    clferry_exchange *made;
    check(clferry_exchange_create(ferry, &made));
    for (int i = 0; i < faces; i++) {
        check(clferry_exchange_add_send(made, over, &(clferry_rect){.place = place(0, face(i))}, region, peer, i));
        check(clferry_exchange_add_recv(made, over, &(clferry_rect){.place = place(1, face(i))}, region, peer, i));
    }
    return made;
}

static void time_all(clferry_engine *ferry, size_t most, size_t longest_face) {
    print_header("by hand, us", "clferry, us");
    for (size = 16 << 10; size <= longest_face; size *= 4) {
        exchange = exchange_of_faces(ferry, comm, FACES);
        print_row("three faces each way", exchange_by_hand, exchange_by_clferry, FACES, 0);
        clferry_exchange_destroy(exchange);
    }
    size = most;
    /* Long messages start the probes of the peer route, and copies are staged until those have ended. */
    for (int probe = 0; probe < 3; probe++) {
        messages_by_clferry();
        if (strcmp(clferry_last_route(), "shared-device") == 0) sleep(3);
    }
    print_row("a message and a reply", messages_by_hand, messages_by_clferry, 1, 0);
    size = most < 64 * MIB ? most : 64 * MIB;
    print_row("all-reduce", reduce_by_hand, reduce_by_clferry, 1, 1);
}

static void time_compression(clferry_engine *plain_engine, const char *path, size_t most) {
    FILE *file = fopen(path, "rb");
    if (!file) perror(path), fail("the file cannot be opened");
    char *bytes = malloc(most);
    const size_t len = bytes ? fread(bytes, 1, most, file) : 0;
    fclose(file);
    if (len == 0) fail("the file is empty, or cannot be read");
    for (size_t i = len; i < most; i++) bytes[i] = bytes[i - len];
    data = (cl_uint *)bytes, size = most;

    clferry_engine *ferry;
    check(clferry_create_with(&ferry, (const cl_ulong[]){CLFERRY_COMPRESS, CLFERRY_COMPRESS_ALWAYS, 0}));
    check(clferry_comm_create(ferry, MPI_COMM_WORLD, &compressing));
    print_header("plain, us", "always, us");
    print_row("a message and a reply", messages_by_clferry, messages_compressed, 1, 0);
    if (rank == 0) printf("The compression ratio is %.3f.\n", (double)size / clferry_last_link_bytes());
    exchange = exchange_of_faces(plain_engine, comm, 1), compressed_exchange = exchange_of_faces(ferry, compressing, 1);
    print_row("one face each way", exchange_by_clferry, exchange_compressed, 1, 0);
    if (rank == 0) printf("The compression ratio is %.3f.\n", 2.0 * size / clferry_last_link_bytes());
    clferry_exchange_destroy(exchange), clferry_exchange_destroy(compressed_exchange);
    clferry_comm_destroy(compressing);
    clferry_destroy(ferry);
    free(bytes);
}

/* The ranks take a platform's GPUs in turn, or the first device if there is no GPU. */
static cl_device_id choose_device(void) {
    cl_platform_id platforms[16];
    cl_device_id devices[16];
    cl_uint count, found;
    check(clGetPlatformIDs(16, platforms, &count));
    for (cl_uint i = 0; i < count && i < 16; i++) {
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_GPU, 16, devices, &found) == CL_SUCCESS) return devices[rank % found];
    }
    check(clGetDeviceIDs(platforms[0], CL_DEVICE_TYPE_ALL, 1, devices, NULL));
    return devices[0];
}

int main(int argc, char **argv) {
    int ranks;
    char *rest = "", name[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const long mib = argc > 1 ? strtol(argv[1], &rest, 10) : 256;
    if (ranks != 2 || argc > 3 || *rest || mib < 1 || mib > 1024) {
        fail("usage: mpiexec -n 2 clferry-mpi-bench [MOST_MIB [FILE]], with a whole number from 1 to 1024");
    }
    const size_t most = mib * MIB, longest_face = most < 16 * MIB ? most : 16 * MIB;
    const size_t room = most > FACES * (longest_face + 4096) ? most : FACES * (longest_face + 4096);
    peer = 1 - rank;

    cl_int code;
    const cl_device_id device = choose_device();
    const cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &code);
    check(code);
    queue = clCreateCommandQueue(context, device, 0, &code);
    for (int end = 0; end < 2; end++) {
        check(code);
        buffers[end] = clCreateBuffer(context, CL_MEM_READ_WRITE, room, NULL, &code);
        check(code);
        const cl_mem host = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, room, NULL, &code);
        pinned[end] = clEnqueueMapBuffer(queue, host, CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, room, 0, NULL, NULL, &code);
    }
    check(code);
    clferry_engine *ferry;
    check(clferry_create_with(&ferry, (const cl_ulong[]){CLFERRY_COMPRESS, CLFERRY_COMPRESS_OFF, 0}));
    check(clferry_comm_create(ferry, MPI_COMM_WORLD, &comm));
    check(clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL));
    if (rank == 0) printf("Rank 0 is on %s. Times are medians.\n", name);
    if (argc > 2) time_compression(ferry, argv[2], most);
    else time_all(ferry, most, longest_face);
    clferry_comm_destroy(comm);
    clferry_destroy(ferry);
    return MPI_Finalize();
}
