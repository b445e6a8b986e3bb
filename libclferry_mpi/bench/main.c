/* clferry-mpi-bench: times exchanges, a long message and an all-reduce between two ranks, beside the same
 * work by hand through pinned memory. Every result is compared.
 *
 *     mpiexec -n 2 clferry-mpi-bench [--cuda] [MOST_MIB [FILE]]
 *
 * With --cuda the ends are CUDA pointers. It then adds a stencil's step and a transpose, and the times of MPI
 * itself on those pointers if it takes them.
 *
 * CLFERRY_MPI_PATH=network times the path between nodes. MOST_MIB limits the sizes; it is 256 by default.
 * With a FILE, it times a message and an exchange of those bytes, repeated to MOST_MIB, plain and compressed.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"

int rank, peer;

void fail(const char *reason) {
    fprintf(stderr, "rank %d: %s\n", rank, reason);
    exit(EXIT_FAILURE);
}

void check(cl_int code) {
    if (code != CL_SUCCESS) fail(*clferry_last_error() ? clferry_last_error() : "an OpenCL call failed");
}

int main(int argc, char **argv) {
    int ranks;
    char *rest = "";
    const int is_cuda = argc > 1 && strcmp(argv[1], "--cuda") == 0;
    argc -= is_cuda, argv += is_cuda;
    const long mib = argc > 1 ? strtol(argv[1], &rest, 10) : 256;
    if (argc > 3 || *rest || mib < 1 || mib > 1024) {
        fail("usage: mpiexec -n 2 clferry-mpi-bench [--cuda] [MOST_MIB [FILE]], with a whole number from 1 to 1024");
    }
    if (is_cuda && argc > 2) fail("CUDA pointers are never compressed, so --cuda takes no FILE");
    const size_t most = mib * MIB, room = room_for_messages(most);

    /* Open MPI leaves out its path between GPUs unless a context is current when it starts. */
    device on = {0};
    if (is_cuda) on = open_cuda(room > room_for_grids(most) ? room : room_for_grids(most));
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2) fail("it needs two ranks: mpiexec -n 2 clferry-mpi-bench");
    peer = 1 - rank;
    if (is_cuda) on.is_known_to_mpi = mpi_takes_cuda();
    else on = open_opencl(room);
    clferry_engine *ferry;
    clferry_comm *comm;
    check(clferry_create_with(&ferry, (const cl_ulong[]){CLFERRY_COMPRESS, CLFERRY_COMPRESS_OFF, 0}));
    check(clferry_comm_create(ferry, MPI_COMM_WORLD, &comm));
    if (rank == 0) printf("Rank 0 is on %s. Times are medians.\n", on.name);
    if (argc > 2) time_compression(&on, ferry, comm, most, argv[2]);
    else time_messages(&on, ferry, comm, most);
    if (is_cuda) time_grids(&on, ferry, comm, most);
    clferry_comm_destroy(comm);
    clferry_destroy(ferry);
    return MPI_Finalize();
}
