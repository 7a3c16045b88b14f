/* The ways to send, match and withdraw a message, each with an inline, an eager and a large one.
 * On a software device, 30001 bytes go in pieces. */
#include "cases.h"

#include <sys/mman.h>

static const size_t SIZES[] = {0, 24, 3000, 30001, 70001};
enum { KINDS = LENGTH(SIZES), ROOM = 80000 };

/* One message of each size in flight, tagged with its index. */
struct outbox {
    void *buffers[KINDS];
    MPI_Request requests[KINDS];
};

typedef int start_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static struct outbox send_each_size(start_send *start, int destination) {
    struct outbox outbox;
    for (int i = 0; i < KINDS; i++) {
        outbox.buffers[i] = filled_buffer(SIZES[i], seed_of(job.rank, i));
        start(outbox.buffers[i], SIZES[i], MPI_BYTE, destination, i, WORLD, &outbox.requests[i]);
    }
    return outbox;
}

static void finish(struct outbox *outbox) {
    for (int i = 0; i < KINDS; i++) {
        MPI_Wait(&outbox->requests[i], MPI_STATUS_IGNORE);
        free(outbox->buffers[i]);
    }
}

static void receive_each_size(int source) {
    for (int i = 0; i < KINDS; i++) receive_pattern(SIZES[i], i, source, i);
}

static void verify_by_status(const void *buffer, const MPI_Status *status) {
    CHECK(status->MPI_TAG >= 0 && status->MPI_TAG < KINDS);
    verify_message(buffer, SIZES[status->MPI_TAG], seed_of(status->MPI_SOURCE, status->MPI_TAG),
                   status);
}

CASE(synchronous_sends) {
    struct outbox outbox = send_each_size(MPI_Issend, job.next);
    for (int i = 0, done; i < KINDS; i++) {
        MPI_Test(&outbox.requests[i], &done, MPI_STATUS_IGNORE);
        CHECK(!done);
    }
    MPI_Barrier(WORLD);
    receive_each_size(job.previous);
    finish(&outbox);
}

CASE(buffered_sends) {
    int bytes = KINDS * (ROOM + MPI_BSEND_OVERHEAD);
    void *attached = blank_buffer(bytes);
    MPI_Buffer_attach(attached, bytes);
    struct outbox outbox = send_each_size(MPI_Ibsend, job.next);
    finish(&outbox);
    receive_each_size(job.previous);
    MPI_Buffer_detach(&attached, &bytes);
    free(attached);
}

CASE(persistent_requests) {
    for (int i = 0; i < KINDS; i++) {
        void *outgoing = blank_buffer(SIZES[i]), *incoming = blank_buffer(SIZES[i]);
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Recv_init(incoming, SIZES[i], MPI_BYTE, job.previous, 0, WORLD, &requests[0]);
        MPI_Send_init(outgoing, SIZES[i], MPI_BYTE, job.next, 0, WORLD, &requests[1]);
        for (int round = 0; round < 3; round++) {
            fill(outgoing, SIZES[i], seed_of(job.rank, round));
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, statuses);
            verify_message(incoming, SIZES[i], seed_of(job.previous, round), &statuses[0]);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
        free(outgoing);
        free(incoming);
    }
}

CASE(to_self) {
    struct outbox outbox = send_each_size(MPI_Isend, job.rank);
    receive_each_size(job.rank);
    finish(&outbox);
}

CASE(wildcards) {
    if (job.rank != 0) {
        struct outbox outbox = send_each_size(MPI_Isend, 0);
        finish(&outbox);
        return;
    }
    int *next_tag = calloc(job.size, sizeof *next_tag);
    void *buffer = blank_buffer(ROOM);
    for (int i = 0; i < KINDS * (job.size - 1); i++) {
        MPI_Status status;
        MPI_Recv(buffer, ROOM, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK_EQUAL(status.MPI_TAG, next_tag[status.MPI_SOURCE]++);
        verify_by_status(buffer, &status);
    }
    free(buffer);
    free(next_tag);
}

/* Waiting for the last message first makes all the others unexpected. */
CASE(unexpected) {
    struct outbox outbox = send_each_size(MPI_Isend, job.next);
    MPI_Probe(job.previous, KINDS - 1, WORLD, MPI_STATUS_IGNORE);
    for (int i = KINDS - 1; i >= 0; i--) receive_pattern(SIZES[i], i, job.previous, i);
    finish(&outbox);
}

CASE(probe) {
    struct outbox outbox = send_each_size(MPI_Isend, job.next);
    for (int i = 0; i < KINDS; i++) {
        MPI_Status status;
        int found = 0, bytes;
        while (!found) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        CHECK_EQUAL(bytes, SIZES[i]);
        receive_pattern(bytes, i, status.MPI_SOURCE, status.MPI_TAG);
    }
    finish(&outbox);
}

CASE(matched_probe) {
    struct outbox outbox = send_each_size(MPI_Isend, job.next);
    MPI_Message messages[KINDS];
    MPI_Status status;
    for (int i = 0; i < KINDS; i++)
        MPI_Mprobe(job.previous, MPI_ANY_TAG, WORLD, &messages[i], &status);
    void *buffer = blank_buffer(ROOM);
    for (int i = KINDS - 1; i >= 0; i--) {
        MPI_Mrecv(buffer, ROOM, MPI_BYTE, &messages[i], &status);
        CHECK_EQUAL(status.MPI_TAG, i);
        verify_by_status(buffer, &status);
    }
    free(buffer);
    finish(&outbox);
}

CASE(cancel) {
    void *withdrawn = blank_buffer(ROOM);
    for (int i = 0, cancelled; i < KINDS; i++) {
        MPI_Request request;
        MPI_Status status;
        MPI_Irecv(withdrawn, ROOM, MPI_BYTE, job.previous, i, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
    MPI_Barrier(WORLD);
    struct outbox outbox = send_each_size(MPI_Isend, job.next);
    receive_each_size(job.previous);
    finish(&outbox);
    verify_blank(withdrawn, ROOM);
    free(withdrawn);
}

CASE(truncation) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    struct outbox outbox = send_each_size(MPI_Isend, job.next);
    receive_pattern(SIZES[0], 0, job.previous, 0);
    for (int i = 1, error_class; i < KINDS; i++) {
        size_t wanted = SIZES[i] / 2;
        char *buffer = blank_buffer(SIZES[i]);
        int error = MPI_Recv(buffer, wanted, MPI_BYTE, job.previous, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Error_class(error, &error_class);
        CHECK_EQUAL(error_class, MPI_ERR_TRUNCATE);
        verify(buffer, wanted, seed_of(job.previous, i));
        verify_blank(buffer + wanted, SIZES[i] - wanted);
        free(buffer);
    }
    finish(&outbox);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Receives `job.largest` bytes into `wanted` at `buffer`. */
static void receive_truncated(char *buffer, size_t wanted) {
    void *outgoing = filled_buffer(job.largest, seed_of(job.rank, wanted));
    MPI_Request sending;
    int error_class;
    MPI_Isend(outgoing, job.largest, MPI_BYTE, job.next, 0, WORLD, &sending);
    MPI_Error_class(MPI_Recv(buffer, wanted, MPI_BYTE, job.previous, 0, WORLD, MPI_STATUS_IGNORE),
                    &error_class);
    CHECK_EQUAL(error_class, MPI_ERR_TRUNCATE);
    CHECK(MPI_Wait(&sending, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    verify(buffer, wanted, seed_of(job.previous, wanted));
    free(outgoing);
}

CASE(large_truncation) {
    const size_t lengths[] = {0, 1, 4 * KIB + 1, job.largest / 2, job.largest - 1};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (size_t i = 0; i < LENGTH(lengths); i++) {
        char *buffer = blank_buffer(job.largest);
        receive_truncated(buffer, lengths[i]);
        verify_blank(buffer + lengths[i], job.largest - lengths[i]);
        pass_along(buffer, buffer + job.largest / 2, job.largest / 2, i);
        free(buffer);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(truncation_at_the_end_of_a_mapping) {
    size_t half = job.largest / 2;
    char *pages = mmap(NULL, job.largest, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(pages, half, PROT_READ | PROT_WRITE) == 0);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    receive_truncated(pages, half);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    munmap(pages, job.largest);
}

/* From each layout to each, at sizes on both sides of every limit. Nothing else is sent. */
CASE_OF_KIND(every_layout_to_oneself, ENDS_THE_JOB) {
    for (int words = 1; (size_t)words * 8 <= job.largest; words *= 4) {
        MPI_Datatype types[2];
        MPI_Type_contiguous(words, MPI_UINT64_T, &types[0]);
        MPI_Type_vector(words, 1, 2, MPI_UINT64_T, &types[1]);
        MPI_Type_commit(&types[0]);
        MPI_Type_commit(&types[1]);
        for (int pair = 0; pair < 4; pair++) {
            int from = pair / 2, to = pair % 2;
            uint64_t *outgoing = filled_buffer(words * 16, pair), *incoming = blank_buffer(words * 16);
            MPI_Sendrecv(outgoing, 1, types[from], job.rank, 0, incoming, 1, types[to], job.rank, 0,
                         WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < words; i++) CHECK(incoming[i * (to + 1)] == outgoing[i * (from + 1)]);
            free(outgoing);
            free(incoming);
        }
        MPI_Type_free(&types[0]);
        MPI_Type_free(&types[1]);
    }
}
