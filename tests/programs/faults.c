/* Cases that hold a job in one state while a test breaks something under it.
 *
 * Rank 0 prints `holding` once the state is reached. The test lets the job go on by creating the
 * file that RELEASE_FILE names. */
#include "cases.h"

#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>

static void announce(const char *state) {
    if (job.rank == 0) puts(state);
    fflush(stdout);
}

static bool is_released(void) {
    const char *path = getenv("RELEASE_FILE");
    CHECK(path != NULL);
    return access(path, F_OK) == 0;
}

static void await_release_outside_mpi(void) {
    while (!is_released()) usleep(50000);
}

/* Small messages and large ones, in both directions. */
CASE(exchange_until_released) {
    void *outgoing = blank_buffer(job.largest), *incoming = blank_buffer(job.largest);
    for (int round = 0, is_last = false; !is_last; round++) {
        is_last = job.rank == 0 && round > 0 && is_released();
        MPI_Bcast(&is_last, 1, MPI_INT, 0, WORLD);
        pass_along(outgoing, incoming, 8, round);
        pass_along(outgoing, incoming, job.largest, round);
        if (round == 0) announce("holding");
    }
    free(outgoing);
    free(incoming);
}

/* The same, and under a lock each rank counts in its neighbour's window, and puts and gets there. */
CASE(update_until_released) {
    const int64_t one = 1;
    size_t bytes = job.largest;
    void *outgoing = blank_buffer(bytes), *incoming = blank_buffer(bytes);
    int64_t *memory = calloc(1, sizeof one + bytes), round = 0, before;
    MPI_Win window;
    MPI_Win_create(memory, sizeof one + bytes, 1, MPI_INFO_NULL, WORLD, &window);
    for (int is_last = false; !is_last; round++) {
        is_last = job.rank == 0 && round > 0 && is_released();
        MPI_Bcast(&is_last, 1, MPI_INT, 0, WORLD);
        pass_along(outgoing, incoming, 8, round);
        pass_along(outgoing, incoming, 5000, round);
        pass_along(outgoing, incoming, bytes, round);
        fill(outgoing, bytes, seed_of(job.rank, ~round));
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, job.next, 0, window);
        MPI_Fetch_and_op(&one, &before, MPI_INT64_T, job.next, 0, MPI_SUM, window);
        MPI_Put(outgoing, bytes, MPI_BYTE, job.next, sizeof one, bytes, MPI_BYTE, window);
        MPI_Win_flush(job.next, window);
        MPI_Get(incoming, bytes, MPI_BYTE, job.next, sizeof one, bytes, MPI_BYTE, window);
        MPI_Win_unlock(job.next, window);
        CHECK_EQUAL(before, round);
        verify(incoming, bytes, seed_of(job.rank, ~round));
        announce(round == 0 ? "holding" : "working");
    }
    MPI_Win_free(&window);
    CHECK_EQUAL(memory[0], round);
    free(memory);
    free(outgoing);
    free(incoming);
}

/* Rank 0 has sent nothing, so no request of its own can tell it what becomes of rank 1. */
CASE(receive_until_released) {
    if (job.rank == 0) {
        receive_pattern(8, 0, 1, 0);
        announce("holding");
        receive_pattern(8, 1, 1, 0);
    } else if (job.rank == 1) {
        send_pattern(8, 0, 0, 0);
        await_release_outside_mpi();
        send_pattern(8, 1, 0, 0);
    }
}

/* Rank 0 is stuck behind a receiver that takes nothing. */
CASE(send_until_released) {
    MPI_Barrier(WORLD);
    announce("holding");
    if (job.rank == 1) await_release_outside_mpi();
    for (int i = 0; i < job.count; i++) {
        if (job.rank == 0) send_pattern(job.largest, i, 1, 0);
        if (job.rank == 1) receive_pattern(job.largest, i, 0, 0);
    }
}

/* A fault for a memory checker to find, inside the transport's copy of the message. */
CASE(send_past_the_buffer) {
    char *outgoing = blank_buffer(1000), incoming[1016];
    MPI_Barrier(WORLD); /* Without a connection, Open MPI would make the copy itself. */
    MPI_Sendrecv(outgoing, sizeof incoming, MPI_BYTE, job.next, 0, incoming, sizeof incoming,
                 MPI_BYTE, job.previous, 0, WORLD, MPI_STATUS_IGNORE);
    free(outgoing);
}

#ifdef OMPI_HAVE_MPI_EXT_FTMPI
static void check_process_failed(int status) {
    int class;
    MPI_Error_class(status, &class);
    CHECK_EQUAL(class, MPIX_ERR_PROC_FAILED);
}

/* The last rank dies on release, owing each of the others a message and the receipt of one. */
CASE_OF_KIND(survive_the_last_rank, ENDS_THE_JOB) {
    int victim = job.size - 1;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (job.rank == victim) {
        for (int rank = 0; rank < victim; rank++) receive_pattern(job.largest, 0, rank, 0);
        MPI_Barrier(WORLD);
        await_release_outside_mpi();
        raise(SIGKILL);
    }
    void *outgoing = blank_buffer(job.largest), *incoming = blank_buffer(job.largest);
    MPI_Request sending;
    send_pattern(job.largest, 0, victim, 0);
    MPI_Barrier(WORLD);
    MPI_Isend(outgoing, job.largest, MPI_BYTE, victim, 1, WORLD, &sending);
    announce("holding");
    check_process_failed(MPI_Recv(incoming, 8, MPI_BYTE, victim, 0, WORLD, MPI_STATUS_IGNORE));
    check_process_failed(MPI_Wait(&sending, MPI_STATUS_IGNORE));
    check_process_failed(MPI_Send(outgoing, 8, MPI_BYTE, victim, 0, WORLD));

    job.next = (job.rank + 1) % victim;
    job.previous = (job.rank + victim - 1) % victim;
    for (int i = 0; i < job.count; i++) pass_along(outgoing, incoming, i % 2 ? 8 : job.largest, i);

    MPI_Comm survivors;
    int total, one = 1;
    CHECK(MPIX_Comm_shrink(WORLD, &survivors) == MPI_SUCCESS);
    CHECK(MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, survivors) == MPI_SUCCESS);
    CHECK_EQUAL(total, victim);
    announce("survived");
    MPI_Comm_free(&survivors);
    free(outgoing);
    free(incoming);
}
#endif
