/* The calls of clferry_mpi.h that name MPI's own types. With backend.c, this is the whole of libclferry_mpi,
 * which is compiled against the user's MPI. */
#define CL_TARGET_OPENCL_VERSION 120
#include <clferry_mpi.h>

#include "backend.h"

cl_int clferry_comm_create_over(clferry_engine *engine, const backend *mpi, clferry_comm **comm);

cl_int clferry_comm_create(clferry_engine *engine, MPI_Comm mpi, clferry_comm **comm) {
    const backend table = clferry_backend_over(mpi);
    return clferry_comm_create_over(engine, &table, comm);
}

cl_int clferry_comm_create_f(clferry_engine *engine, MPI_Fint mpi, clferry_comm **comm) {
    const int is_running = clferry_backend_over(MPI_COMM_NULL).is_running();
    return clferry_comm_create(engine, is_running ? MPI_Comm_f2c(mpi) : MPI_COMM_NULL, comm);
}
