/*
 * Operations between two ranks on one host, for callgrind to count.
 *
 *     instructions FILE CASE OPERATIONS [CASE OPERATIONS]...
 *
 * Only the MPI calls are collected, and each case ends in a dump under its name. A rank waits
 * outside MPI, on a counter in FILE, until what it needs has been sent: polling for it would make
 * the count depend on the other rank's speed. An operation is:
 *
 *     lone     a message of 8 bytes, which the ranks take turns to send
 *     burst    the same, 64 at a time
 *     long     the same as lone, of 8 KiB
 *     put      a put of 8 bytes and a flush, at the origin only
 *     get      the same with a get
 *     idle     a probe that finds nothing, and so one call of progress, at rank 0 only
 */
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { BURST_MESSAGES = 64, WARM_UP_MESSAGES = 4096, TARGET_POLLS = 32, TAG = 1, UNUSED_TAG = 2 };
enum { LONG_WORDS = 1024, WARM_UP_LONG_MESSAGES = 512 };

static int rank, peer;
static MPI_Win window;
/* The origin's buffer, and the target's window. */
static int64_t word;
/* How often each rank has come to `meet`. Null while a connection may still need both in MPI. */
static atomic_uint *arrivals;

/* When the clock began to run slow, or 0. */
static _Atomic int64_t slow_since_ns;

/* Callgrind stretches every delay, and stalls to translate code. A transport that adapts to the
 * time would not take the paths that it takes at full speed, so it gets a clock as slow as itself. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    enum { SLOWDOWN = 500, SECOND_NS = 1000000000 };
    int64_t since_ns = slow_since_ns;
    int status = (int)syscall(SYS_clock_gettime, clock, now);
    if (status == 0 && clock == CLOCK_MONOTONIC && since_ns != 0) {
        int64_t ns = since_ns + (now->tv_sec * SECOND_NS + now->tv_nsec - since_ns) / SLOWDOWN;
        *now = (struct timespec){ns / SECOND_NS, ns % SECOND_NS};
    }
    return status;
}

static void slow_the_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    slow_since_ns = now.tv_sec * 1000000000 + now.tv_nsec;
}

static _Noreturn void fail(const char *problem, const char *word)
{
    fprintf(stderr, "instructions: %s: %s\n", problem, word);
    MPI_Abort(MPI_COMM_WORLD, 2);
    exit(2);
}

static void meet(void)
{
    if (arrivals != NULL) {
        unsigned ours = ++arrivals[rank];
        while (arrivals[peer] < ours) {
            sched_yield();
        }
    }
}

static void progress(void)
{
    int found;
    MPI_Iprobe(peer, UNUSED_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static void message(int step, int count)
{
    static int64_t words[LONG_WORDS];
    MPI_Request request;
    bool sends = step % 2 == rank;
    CALLGRIND_TOGGLE_COLLECT;
    if (sends) {
        MPI_Send(words, count, MPI_INT64_T, peer, TAG, MPI_COMM_WORLD);
    } else {
        MPI_Irecv(words, count, MPI_INT64_T, peer, TAG, MPI_COMM_WORLD, &request);
    }
    CALLGRIND_TOGGLE_COLLECT;
    meet();
    if (!sends) {
        CALLGRIND_TOGGLE_COLLECT;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CALLGRIND_TOGGLE_COLLECT;
    }
}

static void lone(int step)
{
    message(step, 1);
}

static void lone_and_long(int step)
{
    message(step, LONG_WORDS);
}

static void burst(int step)
{
    static int64_t words[BURST_MESSAGES];
    MPI_Request requests[BURST_MESSAGES];
    bool sends = step % 2 == rank;
    CALLGRIND_TOGGLE_COLLECT;
    for (int i = 0; i < BURST_MESSAGES; i++) {
        if (sends) {
            MPI_Isend(&words[i], 1, MPI_INT64_T, peer, TAG, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(&words[i], 1, MPI_INT64_T, peer, TAG, MPI_COMM_WORLD, &requests[i]);
        }
    }
    if (sends) {
        MPI_Waitall(BURST_MESSAGES, requests, MPI_STATUSES_IGNORE);
        /* A send can be complete while the transport still holds it for coalescing. */
        progress();
    }
    CALLGRIND_TOGGLE_COLLECT;
    meet();
    if (!sends) {
        CALLGRIND_TOGGLE_COLLECT;
        MPI_Waitall(BURST_MESSAGES, requests, MPI_STATUSES_IGNORE);
        CALLGRIND_TOGGLE_COLLECT;
    }
}

static void flush(void)
{
    meet();
    /* The software adapter acknowledges when it is polled, which not every progress need do. */
    for (int i = 0; rank == 1 && i < TARGET_POLLS; i++) {
        progress();
    }
    meet();
    if (rank == 0) {
        CALLGRIND_TOGGLE_COLLECT;
        MPI_Win_flush(peer, window);
        CALLGRIND_TOGGLE_COLLECT;
    }
}

static void put(int step)
{
    if (rank == 0) {
        word = step;
        CALLGRIND_TOGGLE_COLLECT;
        MPI_Put(&word, 1, MPI_INT64_T, peer, 0, 1, MPI_INT64_T, window);
        CALLGRIND_TOGGLE_COLLECT;
    }
    flush();
}

static void get(int step)
{
    word = rank == 1 ? step : -1;
    meet();
    if (rank == 0) {
        CALLGRIND_TOGGLE_COLLECT;
        MPI_Get(&word, 1, MPI_INT64_T, peer, 0, 1, MPI_INT64_T, window);
        CALLGRIND_TOGGLE_COLLECT;
    }
    flush();
}

static void idle(int step)
{
    (void)step;
    if (rank == 0) {
        CALLGRIND_TOGGLE_COLLECT;
        progress();
        CALLGRIND_TOGGLE_COLLECT;
    }
}

static void repeat(void (*step)(int), int steps)
{
    for (int i = 0; i < steps; i++) {
        step(i);
    }
    meet();
}

/* The first pass lets the transport adapt to the pattern, and valgrind translate its code. */
static void count(const char *name, void (*step)(int), int steps)
{
    repeat(step, steps);
    CALLGRIND_ZERO_STATS;
    repeat(step, steps);
    CALLGRIND_DUMP_STATS_AT(name);
    meet();
}

/* The window is created, not allocated: within a host Open MPI would otherwise share its memory. */
static void count_in_window(const char *name, void (*step)(int), int steps)
{
    word = -1;
    MPI_Win_create(&word, sizeof word, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    MPI_Barrier(MPI_COMM_WORLD);
    count(name, step, steps);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (word != steps - 1) {
        fail("the last value did not arrive", name);
    }
}

static atomic_uint *map_arrivals(const char *path)
{
    size_t bytes = 2 * sizeof *arrivals;
    int file = open(path, O_RDWR | O_CREAT, 0600);
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED || ftruncate(file, (off_t)bytes) != 0) {
        fail("cannot map", path);
    }
    return mapped;
}

int main(int argc, char **argv)
{
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2 || argc < 4 || argc % 2 != 0) {
        fail("usage", "mpirun -n 2 instructions FILE CASE OPERATIONS ...");
    }
    peer = 1 - rank;

    /* Connecting may need timers. */
    MPI_Barrier(MPI_COMM_WORLD);
    slow_the_clock();

    /* Rings and pools come into being only once there is traffic. */
    repeat(burst, WARM_UP_MESSAGES / BURST_MESSAGES);
    repeat(lone_and_long, WARM_UP_LONG_MESSAGES);
    repeat(lone, WARM_UP_MESSAGES);
    MPI_Barrier(MPI_COMM_WORLD);
    arrivals = map_arrivals(argv[1]);

    CALLGRIND_START_INSTRUMENTATION;
    for (int i = 2; i < argc; i += 2) {
        const char *name = argv[i];
        int operations = atoi(argv[i + 1]);
        if (strcmp(name, "lone") == 0) {
            count(name, lone, operations);
        } else if (strcmp(name, "burst") == 0 && operations % BURST_MESSAGES == 0) {
            count(name, burst, operations / BURST_MESSAGES);
        } else if (strcmp(name, "put") == 0) {
            count_in_window(name, put, operations);
        } else if (strcmp(name, "get") == 0) {
            count_in_window(name, get, operations);
        } else if (strcmp(name, "long") == 0) {
            count(name, lone_and_long, operations);
        } else if (strcmp(name, "idle") == 0) {
            count(name, idle, operations);
        } else {
            fail("not lone, long, put, get, idle, or burst of a multiple of 64", name);
        }
    }
    CALLGRIND_STOP_INSTRUMENTATION;
    slow_since_ns = 0;
    return MPI_Finalize();
}
