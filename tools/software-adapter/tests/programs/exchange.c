/* Every rank trades checked messages of growing size with every other. */
#include <mpi.h>
#include <stdio.h>

enum { MAX_WORDS = 1 << 18 };

int main(int count, char **arguments)
{
    int rank, ranks;
    long wrong = 0, all_wrong;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    static int out[MAX_WORDS], in[MAX_WORDS];
    for (int words = 1; words <= MAX_WORDS; words *= 2) {
        for (int shift = 1; shift < ranks; shift++) {
            int to = (rank + shift) % ranks, from = (rank + ranks - shift) % ranks;
            for (int at = 0; at < words; at++) out[at] = (at + words) * ranks + rank;
            MPI_Sendrecv(out, words, MPI_INT, to, 0, in, words, MPI_INT, from, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
            for (int at = 0; at < words; at++) wrong += in[at] != (at + words) * ranks + from;
        }
    }
    MPI_Reduce(&wrong, &all_wrong, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("wrong=%ld\n", all_wrong);
    MPI_Finalize();
    return 0;
}
