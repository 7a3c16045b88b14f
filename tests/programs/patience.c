/* Ranks that are stopped, or that compute, for `count` seconds at an awkward moment. Two ranks. */
#include "cases.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

static void announce(const char *state) {
    if (job.rank == 0) puts(state);
    fflush(stdout);
}

/* Stops every thread of this process, as a debugger does. A child continues it. */
static void stop_for(int seconds) {
    pid_t self = getpid(), child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        kill(self, SIGSTOP);
        sleep(seconds);
        kill(self, SIGCONT);
        _exit(EXIT_SUCCESS);
    }
    CHECK(waitpid(child, NULL, 0) == child);
}

/* Lets the other rank get there first, since ranks on two hosts have no other signal. */
static void lag(void) { sleep(1); }

/* As the first large message: the receiver needs a second connection, to read it. */
CASE(sender_is_stopped) {
    announce("started");
    MPI_Barrier(WORLD);
    if (job.rank == 0) {
        lag();
        receive_pattern(job.largest, 0, 1, 0);
        return;
    }
    void *outgoing = filled_buffer(job.largest, seed_of(job.rank, 0));
    MPI_Request request;
    MPI_Isend(outgoing, job.largest, MPI_BYTE, 0, 0, WORLD, &request);
    stop_for(job.count);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(outgoing);
}

/* Rank 0 asks for the pair's first connection while rank 1 is stopped, so that the handshake is
 * sure to be unfinished when rank 0 is stopped in its turn. */
static void stop_in_first_contact(int asking_seconds, int answering_seconds) {
    announce("started");
    if (job.rank == 1) {
        stop_for(answering_seconds);
        receive_pattern(8, 0, 0, 0);
        return;
    }
    void *outgoing = filled_buffer(8, seed_of(job.rank, 0));
    MPI_Request request;
    lag();
    MPI_Isend(outgoing, 8, MPI_BYTE, 1, 0, WORLD, &request);
    usleep(300000);
    if (asking_seconds > 0) stop_for(asking_seconds);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    free(outgoing);
}

/* Each of these must be the first case. */
CASE(asking_rank_is_stopped) { stop_in_first_contact(job.count, 2); }
CASE(answering_rank_is_stopped) { stop_in_first_contact(0, job.count + 1); }
CASE(both_ranks_are_stopped) { stop_in_first_contact(job.count, job.count + 2); }

/* More than a receiver's queue and ring hold, in messages too long to be coalesced. */
enum { LAST_MESSAGES = 600, LAST_BYTES = 4000 };

static void send_without_waiting(MPI_Comm communicator) {
    static char outgoing[LAST_MESSAGES][LAST_BYTES];
    for (int i = 0; i < LAST_MESSAGES; i++) {
        MPI_Request request;
        fill(outgoing[i], LAST_BYTES, seed_of(job.rank, i));
        MPI_Isend(outgoing[i], LAST_BYTES, MPI_BYTE, 0, 0, communicator, &request);
        MPI_Request_free(&request);
    }
}

/* Rank 1 finalizes at once. These need async_mpi_finalize, which leaves out the fence as MPI
 * Sessions does. */
CASE_OF_KIND(receiver_computes_past_finalize, ENDS_THE_JOB) {
    announce("started");
    MPI_Barrier(WORLD);
    if (job.rank == 1) {
        send_without_waiting(WORLD);
        return;
    }
    sleep(job.count);
    for (int i = 0; i < LAST_MESSAGES; i++) receive_pattern(LAST_BYTES, i, 1, 0);
}

/* The launcher must be told to allow an exit without MPI_Finalize. */
CASE_OF_KIND(receiver_exits_without_receiving, ENDS_THE_JOB) {
    announce("started");
    MPI_Barrier(WORLD);
    if (job.rank == 1) {
        send_without_waiting(WORLD);
        return;
    }
    sleep(job.count);
    _exit(EXIT_SUCCESS);
}

/* Each rank finalizes with more for the other than the other has room for. */
CASE_OF_KIND(both_finalize_with_sends_queued, ENDS_THE_JOB) {
    static char outgoing[LAST_BYTES];
    announce("started");
    MPI_Barrier(WORLD);
    for (int i = 0; i < LAST_MESSAGES; i++) {
        MPI_Request request;
        MPI_Isend(outgoing, LAST_BYTES, MPI_BYTE, job.next, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
CASE_OF_KIND(receiver_computes_past_the_session, BEFORE_INIT) {
    static char incoming[LAST_BYTES];
    MPI_Session session;
    MPI_Comm all = open_session(&session);
    announce("started");
    MPI_Barrier(all);
    if (job.rank == 1) send_without_waiting(all);
    if (job.rank == 0) sleep(job.count);
    for (int i = 0; job.rank == 0 && i < LAST_MESSAGES; i++) {
        MPI_Status status;
        MPI_Recv(incoming, LAST_BYTES, MPI_BYTE, 1, 0, all, &status);
        verify_message(incoming, LAST_BYTES, seed_of(1, i), &status);
    }
    MPI_Comm_free(&all);
    MPI_Session_finalize(&session);
}
#endif

/* As the first case: the test takes the link down before the release, and up some time after. */
CASE(connect_when_released) {
    announce("holding");
    const char *path = getenv("RELEASE_FILE");
    CHECK(path != NULL);
    while (access(path, F_OK) != 0) usleep(50000);
    if (job.rank == 0) send_pattern(8, 0, 1, 0);
    if (job.rank == 1) receive_pattern(8, 0, 0, 0);
}
