/* A library that starts MPI and communicates while the loader holds its lock. */
#include <mpi.h>
#include <stddef.h>

__attribute__((constructor)) static void start(void) {
    MPI_Init(NULL, NULL);
    MPI_Barrier(MPI_COMM_WORLD);
}
