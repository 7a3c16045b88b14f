/*
 * How long the last message of a burst takes to arrive while its sender computes.
 *
 *     overlap TEST 8 BURSTS
 *
 * Prints "TEST 8 DELAY us", at the 90th percentile. The two ranks must share a host, and so a clock.
 *
 *     overlap-isend          MPI_Isend, compute, MPI_Waitall
 *     overlap-waited         MPI_Isend, MPI_Waitall, compute
 *     overlap-send           MPI_Send, compute
 *     overlap-alternating    as overlap-isend, each after a burst that is waited for at once
 */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BURST_MESSAGES = 12, WAITED_BURST_MESSAGES = 64, COMPUTE_US = 400, TAG = 1 };

struct shape {
    const char *name;
    bool blocks, waits_first, alternates;
};

static const struct shape SHAPES[] = {
    {.name = "overlap-isend"},
    {.name = "overlap-waited", .waits_first = true},
    {.name = "overlap-send", .blocks = true},
    {.name = "overlap-alternating", .alternates = true},
};

/* MPI_Wtime counts from each process's own start. */
static double now_us(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* Each message holds the time at which it was sent. */
static void send_burst(struct shape shape, int messages, double compute_us)
{
    double sent_us[WAITED_BURST_MESSAGES];
    MPI_Request requests[WAITED_BURST_MESSAGES];
    for (int i = 0; i < messages; i++) {
        sent_us[i] = now_us();
        if (shape.blocks) {
            MPI_Send(&sent_us[i], 1, MPI_DOUBLE, 1, TAG, MPI_COMM_WORLD);
        } else {
            MPI_Isend(&sent_us[i], 1, MPI_DOUBLE, 1, TAG, MPI_COMM_WORLD, &requests[i]);
        }
    }
    if (shape.waits_first) {
        MPI_Waitall(messages, requests, MPI_STATUSES_IGNORE);
    }
    double end_us = now_us() + compute_us;
    while (now_us() < end_us) {
    }
    if (!shape.waits_first && !shape.blocks) {
        MPI_Waitall(messages, requests, MPI_STATUSES_IGNORE);
    }
}

/* Only rank 1 learns the delay. */
static double burst_delay_us(int rank, struct shape shape, int messages, double compute_us)
{
    double sent_us = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        send_burst(shape, messages, compute_us);
        return 0;
    }
    for (int i = 0; i < messages; i++) {
        MPI_Recv(&sent_us, 1, MPI_DOUBLE, 0, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return now_us() - sent_us;
}

static int ascending(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const struct shape *shape = NULL;
    for (size_t i = 0; argc == 4 && i < sizeof SHAPES / sizeof *SHAPES; i++) {
        shape = strcmp(argv[1], SHAPES[i].name) == 0 ? &SHAPES[i] : shape;
    }
    int bursts = shape != NULL && strcmp(argv[2], "8") == 0 ? atoi(argv[3]) : 0;
    double *delays_us = bursts > 0 ? calloc((size_t)bursts, sizeof *delays_us) : NULL;
    if (ranks != 2 || delays_us == NULL) {
        fputs("usage: mpirun -n 2 overlap TEST 8 BURSTS\n", stderr);
        return MPI_Abort(MPI_COMM_WORLD, 2);
    }

    /* Warming up in the waited shape leaves a transport as ready to coalesce as it gets. */
    const struct shape waited = {.waits_first = true};
    for (int i = 0; i <= bursts / 5; i++) {
        burst_delay_us(rank, waited, WAITED_BURST_MESSAGES, 0);
    }
    for (int i = 0; i < bursts; i++) {
        if (shape->alternates) {
            burst_delay_us(rank, waited, WAITED_BURST_MESSAGES, 0);
        }
        delays_us[i] = burst_delay_us(rank, *shape, BURST_MESSAGES, COMPUTE_US);
    }
    qsort(delays_us, (size_t)bursts, sizeof *delays_us, ascending);
    if (rank == 1) {
        printf("%s 8 %.6g us\n", shape->name, delays_us[(size_t)bursts * 9 / 10]);
    }
    free(delays_us);
    return MPI_Finalize();
}
