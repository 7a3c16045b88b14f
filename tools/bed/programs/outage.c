/* Two ranks trade checked messages of several sizes, until the file named in the argument exists.
 * Rank 0 prints a line for each round, and at the end the longest that one took. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_BYTES = 100000 };

static void trade(int rank, int round, int bytes) {
    static unsigned char outgoing[MAX_BYTES], incoming[MAX_BYTES];
    for (int i = 0; i < bytes; i++) outgoing[i] = i + round + rank;
    MPI_Sendrecv(outgoing, bytes, MPI_BYTE, !rank, 0, incoming, bytes, MPI_BYTE, !rank, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < bytes; i++)
        if (incoming[i] != (unsigned char)(i + round + !rank)) MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    int rank, round = 0;
    double longest_seconds = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int is_last = 0; !is_last; round++) {
        double start = MPI_Wtime();
        is_last = access(argv[1], F_OK) == 0;
        MPI_Bcast(&is_last, 1, MPI_INT, 0, MPI_COMM_WORLD);
        for (int bytes = 10; bytes <= MAX_BYTES; bytes *= 10) trade(rank, round, bytes);
        if (MPI_Wtime() - start > longest_seconds) longest_seconds = MPI_Wtime() - start;
        if (rank == 0) puts("running");
        fflush(stdout);
    }
    if (rank == 0)
        printf("The job finished %d rounds with every byte right. The longest took %.1f s.\n", round,
               longest_seconds);
    return MPI_Finalize();
}
