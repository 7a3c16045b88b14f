/* Peers that come and go: spawned jobs, connect and accept, and MPI Sessions. Each of the first two
 * is one round, so that naming it many times shows the counters after every round. */
#include "cases.h"

#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { LARGE_BYTES = 100000 };

static void swap_with(int peer, MPI_Comm communicator, int own_label, int peer_label) {
    /* They stay mapped, so that a growing count of registrations is the transport's doing. */
    static char outgoing[LARGE_BYTES], incoming[LARGE_BYTES];
    for (size_t bytes = 10; bytes <= LARGE_BYTES; bytes *= 100) {
        MPI_Status status;
        fill(outgoing, bytes, seed_of(own_label, bytes));
        memset(incoming, BLANK, bytes);
        MPI_Sendrecv(outgoing, bytes, MPI_BYTE, peer, 0, incoming, bytes, MPI_BYTE, peer, 0,
                     communicator, &status);
        verify_message(incoming, bytes, seed_of(peer_label, bytes), &status);
    }
}

/* The child is rank 0 of its own job, and must not be taken for rank 0 of its parents'. */
enum { CHILD_LABEL = 1000 };

/* Also waits for the child to end. Open MPI 4.1's launcher can leave a new child stuck in PMIx_Init
 * if it starts just as another one exits. */
static void talk_to_child(MPI_Comm child) {
    int pid;
    swap_with(0, child, job.rank, CHILD_LABEL);
    MPI_Bcast(&pid, 1, MPI_INT, 0, child);
    MPI_Comm_disconnect(&child);
    do usleep(20000);
    while (kill(pid, 0) == 0);
}

static void talk_to_parents(MPI_Comm parents) {
    int count, pid = getpid();
    MPI_Comm_remote_size(parents, &count);
    for (int rank = 0; rank < count; rank++) swap_with(rank, parents, CHILD_LABEL, rank);
    MPI_Bcast(&pid, 1, MPI_INT, MPI_ROOT, parents);
    MPI_Comm_disconnect(&parents);
}

static MPI_Comm spawn_child(char *role) {
    MPI_Comm child;
    MPI_Comm_spawn(job.program, (char *[]){role, NULL}, 1, MPI_INFO_NULL, 0, WORLD, &child,
                   MPI_ERRCODES_IGNORE);
    return child;
}

CASE(spawn) { talk_to_child(spawn_child("spawned_child")); }

CASE(spawned_child) {
    MPI_Comm parents;
    MPI_Comm_get_parent(&parents);
    talk_to_parents(parents);
}

/* Stays in MPI for `count` hundredths of a second, which is long enough to notice the child's end. */
static void outlive(MPI_Comm child, bool disconnects) {
    swap_with(0, child, job.rank, CHILD_LABEL);
    MPI_Barrier(child);
    if (disconnects) MPI_Comm_disconnect(&child);
    for (int i = 0; i < job.count; i++) {
        usleep(10000);
        MPI_Barrier(WORLD);
    }
}

static void exit_without_finalize(bool disconnects) {
    MPI_Comm parents;
    MPI_Comm_get_parent(&parents);
    for (int rank = 0; rank < 2; rank++) swap_with(rank, parents, CHILD_LABEL, rank);
    MPI_Barrier(parents);
    if (disconnects) MPI_Comm_disconnect(&parents);
    usleep(200000);
    _exit(EXIT_SUCCESS);
}

CASE(outlive_a_disconnected_child) { outlive(spawn_child("disconnect_and_exit"), true); }
CASE(disconnect_and_exit) { exit_without_finalize(true); }
CASE(outlive_a_connected_child) { outlive(spawn_child("exit_while_connected"), false); }
CASE(exit_while_connected) { exit_without_finalize(false); }

/* The client is a child that has already disconnected once. */
CASE(accept) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm child = spawn_child("connecting_child");
    if (job.rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Send(port, sizeof port, MPI_CHAR, 0, 0, child);
    }
    MPI_Comm_disconnect(&child);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &child);
    talk_to_child(child);
    if (job.rank == 0) MPI_Close_port(port);
}

CASE(connecting_child) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm parents;
    MPI_Comm_get_parent(&parents);
    MPI_Recv(port, sizeof port, MPI_CHAR, 0, 0, parents, MPI_STATUS_IGNORE);
    MPI_Comm_disconnect(&parents);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &parents);
    talk_to_parents(parents);
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
static bool may_fence_again;

/* PMIx 5's server answers a client's finalize, and only then notes it. If it sees the socket close
 * in between, it leaves the client out of every later fence. No BTL runs between the answer and
 * this call, so the program gives the server time. */
int shutdown(int socket, int how) {
    if (may_fence_again) usleep(100000);
    return syscall(SYS_shutdown, socket, how);
}

MPI_Comm open_session(MPI_Session *session) {
    MPI_Group group;
    MPI_Comm all;
    may_fence_again = true;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, session);
    MPI_Group_from_session_pset(*session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &all);
    MPI_Group_free(&group);
    MPI_Comm_rank(all, &job.rank);
    return all;
}

/* Closing the last session closes the transport, and the next session starts it again. */
static void open_sessions(useconds_t lag_us) {
    for (int round = 0; round < job.count; round++) {
        MPI_Session session;
        MPI_Comm all = open_session(&session);
        MPI_Comm_size(all, &job.size);
        for (int peer = 0; peer < job.size; peer++)
            for (int repeat = 0; peer != job.rank && repeat < 3; repeat++)
                swap_with(peer, all, job.rank, peer);
        MPI_Comm_free(&all);
        if (job.rank == round % job.size) usleep(lag_us);
        MPI_Session_finalize(&session);
    }
}

CASE_OF_KIND(sessions, BEFORE_INIT) { open_sessions(0); }

/* Each rank in turn is still in one session when the others open the next. */
CASE_OF_KIND(sessions_with_a_late_rank, BEFORE_INIT) { open_sessions(500000); }

/* Rank 0 stays in its first session until rank 1 has opened its second. This needs a start with no
 * fence. */
CASE_OF_KIND(one_rank_opens_a_second_session, BEFORE_INIT) {
    MPI_Session session;
    MPI_Comm all = open_session(&session);
    MPI_Barrier(all);
    MPI_Comm_free(&all);
    if (job.rank == 1) {
        MPI_Session_finalize(&session);
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        signal_outside_mpi("reopened");
    } else {
        await_outside_mpi("reopened", 1);
    }
    MPI_Session_finalize(&session);
}

/* The child has its parent's name in the job. */
CASE(run_an_mpi_program) {
    int status;
    pid_t child = fork();
    if (child == 0) _exit(execl(job.program, job.program, "start_and_stop", (char *)NULL));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

CASE_OF_KIND(start_and_stop, ENDS_THE_JOB) {
    may_fence_again = true;
    CHECK(freopen("/dev/null", "w", stdout) != NULL);
}

/* Making a communicator does not connect ranks 0 and 3. So their first message is queued, and names
 * the communicator. Each is packed, and near the eager limit of 12400 bytes. */
CASE_OF_KIND(sessions_begin_with_a_packed_rendezvous, BEFORE_INIT) {
    static int cells[2 * 3200];
    for (int count = 3068; count <= 3100; count += 8) {
        MPI_Session session;
        MPI_Datatype evens;
        MPI_Comm all = open_session(&session);
        MPI_Type_vector(count, 1, 2, MPI_INT, &evens);
        MPI_Type_commit(&evens);
        for (int i = 0; i < count; i++) cells[2 * i] = job.rank == 0 ? count + i : 0;
        if (job.rank == 0) MPI_Send(cells, 1, evens, 3, 0, all);
        if (job.rank == 3) MPI_Recv(cells, 1, evens, 0, 0, all, MPI_STATUS_IGNORE);
        for (int i = 0; i < count && job.rank == 3; i++) CHECK(cells[2 * i] == count + i);
        MPI_Barrier(all);
        MPI_Type_free(&evens);
        MPI_Comm_free(&all);
        MPI_Session_finalize(&session);
    }
}
#endif
