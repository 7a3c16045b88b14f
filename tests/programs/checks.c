/* The patterns, checks and signals that cases.h declares. */
#include "cases.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>

void check_equal(int64_t actual, int64_t expected, const char *text, const char *file, int line) {
    if (actual != expected)
        fail("%s:%d: %s is %" PRId64 ", not %" PRId64, file, line, text, actual, expected);
}

uint64_t seed_of(int rank, size_t serial) {
    return ((uint64_t)rank << 44 ^ serial) * 0xd1342543de82ef95 + 1;
}

static uint64_t pattern_word(uint64_t seed, size_t offset) {
    uint64_t word = (seed + offset) * 0x9e3779b97f4a7c15;
    return word ^ word >> 32;
}

void fill(void *buffer, size_t bytes, uint64_t seed) {
    size_t whole = bytes - bytes % 8;
    for (size_t offset = 0; offset < whole; offset += 8) {
        uint64_t word = pattern_word(seed, offset);
        memcpy((char *)buffer + offset, &word, 8);
    }
    uint64_t tail = pattern_word(seed, whole);
    memcpy((char *)buffer + whole, &tail, bytes - whole);
}

void verify(const void *buffer, size_t bytes, uint64_t seed) {
    for (size_t offset = 0; offset < bytes; offset += 8) {
        uint64_t expected = pattern_word(seed, offset), found = expected;
        if (bytes - offset >= 8)
            memcpy(&found, (const char *)buffer + offset, 8);
        else
            memcpy(&found, (const char *)buffer + offset, bytes - offset);
        if (found != expected)
            fail("wrong data at byte %zu of %zu: %016" PRIx64 ", not %016" PRIx64, offset, bytes,
                 found, expected);
    }
}

void *blank_buffer(size_t bytes) {
    void *buffer = malloc(bytes + 1);
    CHECK(buffer != NULL);
    return memset(buffer, BLANK, bytes);
}

void *filled_buffer(size_t bytes, uint64_t seed) {
    void *buffer = malloc(bytes + 1);
    CHECK(buffer != NULL);
    fill(buffer, bytes, seed);
    return buffer;
}

void verify_blank(const void *buffer, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset++)
        if (((const unsigned char *)buffer)[offset] != BLANK)
            fail("byte %zu of %zu outside the message was overwritten", offset, bytes);
}

void verify_message(const void *buffer, size_t bytes, uint64_t seed, const MPI_Status *status) {
    MPI_Count received_bytes;
#if MPI_VERSION >= 4
    MPI_Get_elements_c(status, MPI_BYTE, &received_bytes);
#else
    MPI_Get_elements_x(status, MPI_BYTE, &received_bytes);
#endif
    CHECK_EQUAL(received_bytes, bytes);
    verify(buffer, bytes, seed);
}

void send_pattern(size_t bytes, size_t serial, int destination, int tag) {
    void *buffer = filled_buffer(bytes, seed_of(job.rank, serial));
    MPI_Send(buffer, bytes, MPI_BYTE, destination, tag, WORLD);
    free(buffer);
}

void receive_pattern(size_t bytes, size_t serial, int source, int tag) {
    void *buffer = blank_buffer(bytes);
    MPI_Status status;
    MPI_Recv(buffer, bytes, MPI_BYTE, source, tag, WORLD, &status);
    verify_message(buffer, bytes, seed_of(source, serial), &status);
    free(buffer);
}

void pass_along(void *outgoing, void *incoming, size_t bytes, size_t serial) {
    MPI_Status status;
    fill(outgoing, bytes, seed_of(job.rank, serial));
    MPI_Sendrecv(outgoing, bytes, MPI_BYTE, job.next, 0, incoming, bytes, MPI_BYTE, job.previous, 0,
                 WORLD, &status);
    verify_message(incoming, bytes, seed_of(job.previous, serial), &status);
}

/* The launcher makes this directory for each job, and removes it. */
static void signal_path(char path[PATH_MAX], const char *event, int signaller) {
    const char *directory = getenv("PMIX_SERVER_TMPDIR");
    CHECK(directory != NULL);
    snprintf(path, PATH_MAX, "%s/%s.%d", directory, event, signaller);
}

void signal_outside_mpi(const char *event) {
    char path[PATH_MAX];
    signal_path(path, event, job.rank);
    int file = open(path, O_CREAT | O_EXCL | O_WRONLY, 0600);
    CHECK(file >= 0);
    close(file);
}

void await_outside_mpi(const char *event, int signaller) {
    enum { PATIENCE_MS = 60000, STEP_MS = 2 };
    char path[PATH_MAX];
    signal_path(path, event, signaller);
    for (int waited_ms = 0; unlink(path) != 0; waited_ms += STEP_MS) {
        if (waited_ms > PATIENCE_MS) fail("rank %d never signalled \"%s\"", signaller, event);
        usleep(STEP_MS * 1000);
    }
}
