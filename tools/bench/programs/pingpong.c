/*
 * Latency, message rate, bandwidth and atomics between ranks 0 and 1.
 *
 *     pingpong [-W WINDOW] TEST BYTES ITERATIONS [TEST BYTES ITERATIONS]...
 *
 * Each test prints one line, "TEST BYTES VALUE UNIT". An iteration is:
 *
 *     latency            a round trip, of which half is reported
 *     rate, bandwidth    a window of messages, 64 unless told
 *     send-rate          the same by MPI_Send, instead of MPI_Isend
 *     fetch-and-op       an addition to 8 bytes of the other rank's, and a flush
 */
#include <limits.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_WINDOW_MESSAGES = 1024, DATA_TAG = 1, ACK_TAG = 2 };

static int window_messages = 64;

typedef void step_fn(int rank, char *buffer, int bytes);

static _Noreturn void fail(const char *problem, const char *word)
{
    fprintf(stderr, "pingpong: %s: %s\n", problem, word);
    MPI_Abort(MPI_COMM_WORLD, 2);
    exit(2);
}

static int number(const char *word, int least, int most)
{
    char *end;
    long value = strtol(word, &end, 10);
    if (end == word || *end != '\0' || value < least || value > most) {
        fail("not a usable number", word);
    }
    return (int)value;
}

static void round_trip(int rank, char *buffer, int bytes)
{
    if (rank == 0) {
        MPI_Send(buffer, bytes, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD);
    }
    MPI_Recv(buffer, bytes, MPI_BYTE, 1 - rank, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) {
        MPI_Send(buffer, bytes, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD);
    }
}

/* The whole window shares one buffer, so that the transport is timed and not the memory bus. */
static void exchange_window(int rank, char *buffer, int bytes, bool blocks)
{
    MPI_Request requests[MAX_WINDOW_MESSAGES];
    for (int i = 0; i < window_messages; i++) {
        if (blocks) {
            MPI_Send(buffer, bytes, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD);
        } else if (rank == 0) {
            MPI_Isend(buffer, bytes, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(buffer, bytes, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
        }
    }
    MPI_Waitall(blocks ? 0 : window_messages, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, MPI_COMM_WORLD);
    }
}

static void window(int rank, char *buffer, int bytes)
{
    exchange_window(rank, buffer, bytes, false);
}

static void blocking_window(int rank, char *buffer, int bytes)
{
    exchange_window(rank, buffer, bytes, rank == 0);
}

static double seconds_per_step(step_fn *step, int rank, int bytes, int iterations)
{
    char *buffer = malloc((size_t)bytes + 1);
    if (buffer == NULL) {
        fail("out of memory", "the message buffer");
    }
    memset(buffer, 1, (size_t)bytes);

    /* Connecting, registering and first page faults happen before the clock starts. */
    for (int i = 0; i <= iterations / 5; i++) {
        step(rank, buffer, bytes);
    }
    double start = MPI_Wtime();
    for (int i = 0; i < iterations; i++) {
        step(rank, buffer, bytes);
    }
    double elapsed = MPI_Wtime() - start;
    free(buffer);
    return elapsed / iterations;
}

/* The window is created, not allocated: within a host Open MPI would otherwise share its memory. */
static double seconds_per_fetch_and_op(int rank, int iterations)
{
    int64_t counter = 0, one = 1, fetched;
    double start = 0, elapsed = 0;
    MPI_Win win;
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    if (rank == 0) {
        int64_t warm_up = iterations / 5 + 1;
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
        for (int64_t i = 0; i < warm_up + iterations; i++) {
            if (i == warm_up) {
                start = MPI_Wtime();
            }
            MPI_Fetch_and_op(&one, &fetched, MPI_INT64_T, 1, 0, MPI_SUM, win);
            MPI_Win_flush(1, win);
            if (fetched != i) {
                fail("a wrong value was fetched", "fetch-and-op");
            }
        }
        elapsed = MPI_Wtime() - start;
        MPI_Win_unlock(1, win);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_free(&win);
    return elapsed / iterations;
}

static void measure(int rank, const char *test, int bytes, int iterations)
{
    double value;
    const char *unit;
    if (strcmp(test, "latency") == 0) {
        value = seconds_per_step(round_trip, rank, bytes, iterations) / 2 * 1e6;
        unit = "us";
    } else if (strcmp(test, "rate") == 0) {
        value = window_messages / seconds_per_step(window, rank, bytes, iterations);
        unit = "msg/s";
    } else if (strcmp(test, "send-rate") == 0) {
        value = window_messages / seconds_per_step(blocking_window, rank, bytes, iterations);
        unit = "msg/s";
    } else if (strcmp(test, "bandwidth") == 0) {
        value = window_messages / seconds_per_step(window, rank, bytes, iterations) * bytes / 1e6;
        unit = "MB/s";
    } else if (strcmp(test, "fetch-and-op") == 0 && bytes == sizeof(int64_t)) {
        value = seconds_per_fetch_and_op(rank, iterations) * 1e6;
        unit = "us";
    } else {
        fail("not latency, rate, send-rate, bandwidth, or fetch-and-op of 8 bytes", test);
    }
    if (rank == 0) {
        printf("%s %d %.6g %s\n", test, bytes, value, unit);
    }
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int first = 1;
    if (argc > 2 && strcmp(argv[1], "-W") == 0) {
        window_messages = number(argv[2], 1, MAX_WINDOW_MESSAGES);
        first = 3;
    }
    if (ranks != 2 || argc == first || (argc - first) % 3 != 0) {
        fail("usage", "mpirun -n 2 pingpong [-W WINDOW] TEST BYTES ITERATIONS ...");
    }
    for (int i = first; i < argc; i += 3) {
        measure(rank, argv[i], number(argv[i + 1], 0, INT_MAX), number(argv[i + 2], 1, INT_MAX));
    }
    return MPI_Finalize();
}
