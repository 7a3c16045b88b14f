/* Counts the plug-in's calls of the allocator on two ranks: `count_allocations ROUNDS`.
 *
 * Rank 0 prints the calls of both until the end of ROUNDS rounds, and then those of as many more. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BURST = 64, LARGEST_BYTES = 40000 };

void *__libc_malloc(size_t);
void *__libc_calloc(size_t, size_t);
void *__libc_realloc(void *, size_t);

static _Atomic long allocations;

static void count(void *caller) {
    Dl_info library;
    if (dladdr(caller, &library) && strstr(library.dli_fname, "mca_btl_verbs")) allocations++;
}

void *malloc(size_t bytes) {
    count(__builtin_return_address(0));
    return __libc_malloc(bytes);
}

void *calloc(size_t elements, size_t bytes) {
    count(__builtin_return_address(0));
    return __libc_calloc(elements, bytes);
}

void *realloc(void *old, size_t bytes) {
    count(__builtin_return_address(0));
    return __libc_realloc(old, bytes);
}

static void exchange(int rank, int messages, int bytes) {
    static char outgoing[LARGEST_BYTES], incoming[BURST][LARGEST_BYTES];
    MPI_Request requests[2 * BURST];
    for (int i = 0; i < messages; i++) {
        MPI_Irecv(incoming[i], bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, &requests[2 * i]);
        MPI_Isend(outgoing, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, &requests[2 * i + 1]);
    }
    MPI_Waitall(2 * messages, requests, MPI_STATUSES_IGNORE);
}

int main(int argc, char **argv) {
    int rank;
    long counts[2], totals[2];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int phase = 0; phase < 2; phase++) {
        /* Inline, coalesced, through a registered buffer, in pieces on a software device, and by RDMA. */
        for (int round = 0; round < atoi(argv[1]); round++) {
            exchange(rank, 1, 8);
            exchange(rank, BURST, 8);
            exchange(rank, 1, 4000);
            exchange(rank, 1, 20000);
            exchange(rank, 1, LARGEST_BYTES);
        }
        counts[phase] = allocations;
        allocations = 0;
    }
    MPI_Reduce(counts, totals, 2, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%ld %ld\n", totals[0], totals[1]);
    return MPI_Finalize();
}
