/* What the transport takes from malloc, and whether it gives it back. */
#include "cases.h"

#include <malloc.h>

static int64_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void check_growth(int64_t before, size_t most_bytes) {
    int64_t growth = heap_bytes() - before;
    if (growth > (int64_t)most_bytes) fail("the heap grew by %ld bytes, not %zu", growth, most_bytes);
}

/* Rank 0 queues `count` eager messages for a rank that takes none of them yet. */
CASE(queued_sends_take_their_size) {
    enum { BYTES = 12 * KIB, REQUEST_BYTES = 1536 };
    MPI_Request *requests = calloc(job.count, sizeof *requests);
    void *buffer = filled_buffer(BYTES, seed_of(0, 0));
    MPI_Barrier(WORLD);
    if (job.rank == 0) {
        int64_t before = heap_bytes();
        for (int i = 0; i < job.count; i++) MPI_Isend(buffer, BYTES, MPI_BYTE, 1, 0, WORLD, &requests[i]);
        check_growth(before, job.count * (BYTES + KIB / 2 + REQUEST_BYTES));
        signal_outside_mpi("queued");
        MPI_Waitall(job.count, requests, MPI_STATUSES_IGNORE);
        check_growth(before, 3 * MIB + job.count * REQUEST_BYTES);
    } else if (job.rank == 1) {
        await_outside_mpi("queued", 0);
        for (int i = 0; i < job.count; i++) receive_pattern(BYTES, 0, 0, 0);
    }
    free(buffer);
    free(requests);
}

/* Two at a time, so that a staging buffer that was given back too soon would be shared. */
static void use_two_windows(int round) {
    int64_t cells[2] = {0}, values[2] = {2 * round + 1, 2 * round + 2};
    MPI_Win windows[2];
    for (int i = 0; i < 2; i++) MPI_Win_create(&cells[i], 8, 8, MPI_INFO_NULL, WORLD, &windows[i]);
    for (int i = 0; i < 2; i++) MPI_Win_fence(0, windows[i]);
    for (int i = 0; i < 2; i++) MPI_Put(&values[i], 1, MPI_INT64_T, job.next, 0, 1, MPI_INT64_T, windows[i]);
    for (int i = 0; i < 2; i++) MPI_Win_fence(0, windows[i]);
    for (int i = 0; i < 2; i++) MPI_Win_free(&windows[i]);
    CHECK(cells[0] == values[0] && cells[1] == values[1]);
}

CASE(freed_windows_leave_no_staging_buffer) {
    for (int round = 0; round < 10; round++) use_two_windows(round);
    int64_t before = heap_bytes();
    for (int round = 0; round < job.count; round++) use_two_windows(round);
    /* Between nodes, Open MPI 5.0.7 loses 3 KiB with each window over any BTL. */
    check_growth(before, 2 * job.count * 4 * KIB);
}
