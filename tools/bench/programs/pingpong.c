/*
 * Latency, message rate and bandwidth between ranks 0 and 1.
 *
 *     pingpong TEST BYTES ITERATIONS [TEST BYTES ITERATIONS]...
 *
 * TEST is latency, rate or bandwidth. Each prints one line, "TEST BYTES VALUE UNIT". An iteration
 * of latency is a round trip, of which half is reported; of the others, a window of messages.
 */
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW_MESSAGES = 64, DATA_TAG = 1, ACK_TAG = 2 };

typedef void step_fn(int rank, char *buffer, int bytes);

static _Noreturn void fail(const char *problem, const char *word)
{
    fprintf(stderr, "pingpong: %s: %s\n", problem, word);
    MPI_Abort(MPI_COMM_WORLD, 2);
    exit(2);
}

static int number(const char *word, int least)
{
    char *end;
    long value = strtol(word, &end, 10);
    if (end == word || *end != '\0' || value < least || value > INT_MAX) {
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
static void window(int rank, char *buffer, int bytes)
{
    MPI_Request requests[WINDOW_MESSAGES];
    for (int i = 0; i < WINDOW_MESSAGES; i++) {
        if (rank == 0) {
            MPI_Isend(buffer, bytes, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(buffer, bytes, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
        }
    }
    MPI_Waitall(WINDOW_MESSAGES, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, MPI_COMM_WORLD);
    }
}

static double seconds_per_step(step_fn *step, int rank, int bytes, int iterations)
{
    char *buffer = malloc((size_t)bytes + 1);
    if (buffer == NULL) {
        fail("out of memory", "the message buffer");
    }
    memset(buffer, 1, (size_t)bytes);

    /* Connecting, registering and first page faults happen before the clock starts. */
    for (int i = 0; i <= iterations / 10; i++) {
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

static void measure(int rank, const char *test, int bytes, int iterations)
{
    double value;
    const char *unit;
    if (strcmp(test, "latency") == 0) {
        value = seconds_per_step(round_trip, rank, bytes, iterations) / 2 * 1e6;
        unit = "us";
    } else if (strcmp(test, "rate") == 0) {
        value = WINDOW_MESSAGES / seconds_per_step(window, rank, bytes, iterations);
        unit = "msg/s";
    } else if (strcmp(test, "bandwidth") == 0) {
        value = WINDOW_MESSAGES / seconds_per_step(window, rank, bytes, iterations) * bytes / 1e6;
        unit = "MB/s";
    } else {
        fail("not latency, rate or bandwidth", test);
    }
    if (rank == 0) {
        printf("%s %d %.3f %s\n", test, bytes, value, unit);
    }
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2 || argc < 4 || argc % 3 != 1) {
        fail("usage", "mpirun -n 2 pingpong {latency|rate|bandwidth} BYTES ITERATIONS ...");
    }
    for (int i = 1; i < argc; i += 3) {
        measure(rank, argv[i], number(argv[i + 1], 0), number(argv[i + 2], 1));
    }
    return MPI_Finalize();
}
