/* What the survivors see, under ULFM, of the last rank's death. Rank 0 prints `survived`. */
#include "cases.h"

#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>

#ifdef OMPI_HAVE_MPI_EXT_FTMPI
static bool is_process_failure(int status) {
    int class;
    MPI_Error_class(status, &class);
    CHECK(class == MPI_SUCCESS || class == MPIX_ERR_PROC_FAILED);
    return class != MPI_SUCCESS;
}

/* Ranks 0 and 1 exchange messages that need a request, for `count` hundredths of a second. */
static void go_on(void) {
    for (int i = 0; i < job.count; i++) {
        if (job.rank == 0) send_pattern(KIB, i, 1, 0);
        receive_pattern(KIB, i, 1 - job.rank, 0);
        if (job.rank == 1) send_pattern(KIB, i, 0, 0);
        usleep(10000);
    }
    if (job.rank == 0) puts("survived");
    fflush(stdout);
}

/* The victim never answers the first send to it, which is still queued when Open MPI gives it up. */
static void die_during_first_send(bool is_blocking) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (job.rank == 2) {
        pid_t self = getpid();
        if (fork() == 0) {
            usleep(1000000);
            _exit(kill(self, SIGKILL));
        }
        raise(SIGSTOP);
    }
    if (job.rank == 0) {
        char message[KIB] = {0};
        MPI_Request sending;
        usleep(300000);
        int status = is_blocking ? MPI_Send(message, KIB, MPI_BYTE, 2, 0, WORLD)
                                 : MPI_Isend(message, KIB, MPI_BYTE, 2, 0, WORLD, &sending);
        if (!is_blocking) status = MPI_Wait(&sending, MPI_STATUS_IGNORE);
        CHECK(is_process_failure(status));
    }
    go_on();
}

CASE_OF_KIND(die_during_first_send, ENDS_THE_JOB) { die_during_first_send(true); }
CASE_OF_KIND(die_during_first_isend, ENDS_THE_JOB) { die_during_first_send(false); }

static MPI_Win window;
static char *origin;
static int64_t one = 1, result;

static int put(int rank) { return MPI_Put(origin, job.largest, MPI_BYTE, rank, 8, job.largest, MPI_BYTE, window); }
static int get(int rank) { return MPI_Get(origin, job.largest, MPI_BYTE, rank, 8, job.largest, MPI_BYTE, window); }
static int add(int rank) { return MPI_Fetch_and_op(&one, &result, MPI_INT64_T, rank, 0, MPI_SUM, window); }

/* The victim is stopped when the operation starts, and is killed under it. */
static void die_under(int (*operation)(int rank)) {
    int pid = getpid();
    origin = blank_buffer(job.largest);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Win_create(calloc(8 + job.largest, 1), 8 + job.largest, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_lock_all(0, window);
    MPI_Bcast(&pid, 1, MPI_INT, 2, WORLD);
    if (job.rank == 0) CHECK(operation(2) == MPI_SUCCESS && MPI_Win_flush(2, window) == MPI_SUCCESS);
    MPI_Barrier(WORLD);
    if (job.rank == 2) pause();
    if (job.rank == 0) {
        usleep(200000);
        kill(pid, SIGSTOP);
        usleep(100000);
        if (fork() == 0) {
            usleep(300000);
            _exit(kill(pid, SIGKILL));
        }
        is_process_failure(operation(2));
        CHECK(is_process_failure(MPI_Win_flush(2, window)));
        CHECK(is_process_failure(put(2)) && is_process_failure(get(2)) && is_process_failure(add(2)));
        CHECK(is_process_failure(MPI_Win_flush_all(window)));

        fill(origin, job.largest, 7);
        CHECK(put(1) == MPI_SUCCESS && MPI_Win_flush(1, window) == MPI_SUCCESS);
        memset(origin, 0, job.largest);
        CHECK(get(1) == MPI_SUCCESS && MPI_Win_flush(1, window) == MPI_SUCCESS);
        verify(origin, job.largest, 7);
    }
    go_on();
}

/* An exclusive lock also takes a count on a living rank, which must be given back. */
CASE_OF_KIND(lock_a_dead_rank, ENDS_THE_JOB) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Win_create(&result, sizeof result, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (job.rank == 2) {
        usleep(200000);
        raise(SIGKILL);
    }
    CHECK(is_process_failure(MPI_Recv(NULL, 0, MPI_BYTE, 2, 0, WORLD, MPI_STATUS_IGNORE)));
    for (int round = 0; job.rank == 0 && round < 3; round++) {
        CHECK(is_process_failure(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 2, 0, window)));
        CHECK(is_process_failure(MPI_Win_unlock(2, window)));
        CHECK(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window) == MPI_SUCCESS);
        CHECK(MPI_Win_unlock(1, window) == MPI_SUCCESS);
    }
    go_on();
}

CASE_OF_KIND(die_under_a_put, ENDS_THE_JOB) { die_under(put); }
CASE_OF_KIND(die_under_a_get, ENDS_THE_JOB) { die_under(get); }
CASE_OF_KIND(die_under_an_atomic, ENDS_THE_JOB) { die_under(add); }
#endif
