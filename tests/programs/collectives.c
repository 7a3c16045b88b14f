/* Collectives, whose algorithms change with the size and make many ranks talk at once. */
#include "cases.h"

/* From one word up to a share of `largest` for each rank. */
#define FOR_EACH_SIZE(bytes) for (size_t bytes = 8; bytes * job.size <= job.largest; bytes *= 20)

static char *block_for_each_rank(size_t bytes) {
    char *blocks = blank_buffer(bytes * job.size);
    for (int rank = 0; rank < job.size; rank++)
        fill(blocks + rank * bytes, bytes, seed_of(job.rank, bytes + rank));
    return blocks;
}

static void verify_block_from_each_rank(const char *blocks, size_t bytes, size_t serial) {
    for (int rank = 0; rank < job.size; rank++)
        verify(blocks + rank * bytes, bytes, seed_of(rank, serial));
}

/* As the first case, it makes every pair of ranks connect from both ends at once. */
CASE(alltoall) {
    FOR_EACH_SIZE(bytes) {
        char *outgoing = block_for_each_rank(bytes), *incoming = blank_buffer(bytes * job.size);
        MPI_Alltoall(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, WORLD);
        verify_block_from_each_rank(incoming, bytes, bytes + job.rank);
        free(outgoing);
        free(incoming);
    }
}

CASE(broadcast) {
    int root = 0;
    FOR_EACH_SIZE(bytes) {
        root = (root + 1) % job.size;
        void *buffer = filled_buffer(bytes, seed_of(job.rank, bytes));
        MPI_Bcast(buffer, bytes, MPI_BYTE, root, WORLD);
        verify(buffer, bytes, seed_of(root, bytes));
        free(buffer);
    }
}

CASE(allgather) {
    FOR_EACH_SIZE(bytes) {
        char *own = filled_buffer(bytes, seed_of(job.rank, bytes));
        char *all = blank_buffer(bytes * job.size);
        MPI_Allgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, WORLD);
        verify_block_from_each_rank(all, bytes, bytes);
        free(own);
        free(all);
    }
}

CASE(scatter_and_gather) {
    FOR_EACH_SIZE(bytes) {
        char *all = block_for_each_rank(bytes), *own = blank_buffer(bytes);
        MPI_Scatter(all, bytes, MPI_BYTE, own, bytes, MPI_BYTE, 0, WORLD);
        verify(own, bytes, seed_of(0, bytes + job.rank));
        fill(own, bytes, seed_of(job.rank, 1));
        MPI_Gather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, 0, WORLD);
        if (job.rank == 0) verify_block_from_each_rank(all, bytes, 1);
        free(all);
        free(own);
    }
}

static int64_t *terms(size_t count) {
    int64_t *values = blank_buffer(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = (job.rank + 1) * (i + 1000003);
    return values;
}

static void verify_sums(const int64_t *sums, size_t first, size_t count, int64_t ranks) {
    for (size_t i = 0; i < count; i++)
        CHECK_EQUAL(sums[i], ranks * (ranks + 1) / 2 * (first + i + 1000003));
}

CASE(reductions) {
    FOR_EACH_SIZE(bytes) {
        size_t count = bytes / sizeof(int64_t);
        int64_t *values = terms(count * job.size), *sums = blank_buffer(bytes);
        MPI_Allreduce(values, sums, count, MPI_INT64_T, MPI_SUM, WORLD);
        verify_sums(sums, 0, count, job.size);
        MPI_Scan(values, sums, count, MPI_INT64_T, MPI_SUM, WORLD);
        verify_sums(sums, 0, count, job.rank + 1);
        MPI_Reduce_scatter_block(values, sums, count, MPI_INT64_T, MPI_SUM, WORLD);
        verify_sums(sums, count * job.rank, count, job.size);
        free(values);
        free(sums);
    }
}

/* Nonblocking collectives send from inside the progress engine. */
CASE(overlapping_collectives) {
    MPI_Comm other;
    MPI_Comm_dup(WORLD, &other);
    FOR_EACH_SIZE(bytes) {
        size_t count = bytes / sizeof(int64_t);
        int64_t *values = terms(count), *sums = blank_buffer(bytes);
        char *outgoing = block_for_each_rank(bytes), *incoming = blank_buffer(bytes * job.size);
        MPI_Request requests[3];
        MPI_Iallreduce(values, sums, count, MPI_INT64_T, MPI_SUM, WORLD, &requests[0]);
        MPI_Ialltoall(outgoing, bytes, MPI_BYTE, incoming, bytes, MPI_BYTE, other, &requests[1]);
        MPI_Ibarrier(WORLD, &requests[2]);
        for (size_t i = 0; i < LENGTH(requests); i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        verify_sums(sums, 0, count, job.size);
        verify_block_from_each_rank(incoming, bytes, bytes + job.rank);
        free(values);
        free(sums);
        free(outgoing);
        free(incoming);
    }
    MPI_Comm_free(&other);
}
