/* Times the ways of one row, and prints it. */
#include <stdio.h>
#include <stdlib.h>

#include "bench.h"

enum { WAYS = 3, MAX_ROUNDS = 31 };

double seconds_in_mpi;

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

void print_header(const char *baseline, const char *ours) {
    if (rank == 0) printf("%-24s %9s %11s %11s %9s  path\n", "work", "KiB each", baseline, ours, "speed-up");
}

/* The ways alternate. A round's time is the slower rank's. */
void print_row(const char *name, size_t size, way *const ways[3], void (*verify)(way *), int repeats) {
    const int rounds = size > 64 * MIB ? 7 : size > 4 * MIB ? 15 : MAX_ROUNDS, count = ways[2] ? 3 : 2;
    /* The last are the baseline's seconds in MPI. */
    double seconds[WAYS + 1][MAX_ROUNDS] = {{0}}, median[WAYS + 1];
    for (int i = 0; i < count; i++) verify(ways[i]);
    for (int round = 0; round < rounds; round++) {
        seconds_in_mpi = 0;
        for (int i = 0; i < count; i++) {
            MPI_Barrier(MPI_COMM_WORLD);
            const double began = MPI_Wtime();
            ways[i]();
            seconds[i][round] = (MPI_Wtime() - began) / repeats;
        }
        seconds[WAYS][round] = seconds_in_mpi;
    }
    verify(ways[1]);
    MPI_Allreduce(MPI_IN_PLACE, seconds, (WAYS + 1) * MAX_ROUNDS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (int i = 0; i <= WAYS; i++) {
        qsort(seconds[i], rounds, sizeof(double), compare);
        median[i] = seconds[i][rounds / 2] * 1e6;
    }
    if (rank != 0) return;
    printf("%-24s %9zu %11.1f %11.1f %8.2fx  %s", name, size >> 10, median[0], median[1], median[0] / median[1],
           clferry_last_route());
    if (median[WAYS] > 0) printf("; by hand, %.1f us are in MPI", median[WAYS]);
    if (ways[2]) printf("; MPI on the device takes %.1f us, %.2fx", median[2], median[2] / median[1]);
    printf("\n");
    fflush(stdout);
}
