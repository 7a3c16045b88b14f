/* Eight threads of each rank inside MPI at once. These cases need `threads`. */
#include "cases.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { THREADS = 8 };

static pthread_barrier_t start_line;
static void (*thread_body)(int thread);

static void *start_thread(void *index) {
    pthread_barrier_wait(&start_line);
    thread_body((intptr_t)index);
    return NULL;
}

static void run_on_all_threads(void (*body)(int thread)) {
    int level;
    MPI_Query_thread(&level);
    CHECK_EQUAL(level, MPI_THREAD_MULTIPLE);
    pthread_t threads[THREADS];
    thread_body = body;
    pthread_barrier_init(&start_line, NULL, THREADS);
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, start_thread, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&start_line);
}

/* Each thread has its own tag. */
static void shift(void *outgoing, void *incoming, size_t bytes, int thread, int round) {
    int distance = 1 + (thread + round) % (job.size - 1);
    int destination = (job.rank + distance) % job.size;
    int source = (job.rank + job.size - distance) % job.size;
    size_t serial = (size_t)round * THREADS + thread;
    MPI_Status status;
    fill(outgoing, bytes, seed_of(job.rank, serial));
    MPI_Sendrecv(outgoing, bytes, MPI_BYTE, destination, thread, incoming, bytes, MPI_BYTE, source,
                 thread, WORLD, &status);
    verify_message(incoming, bytes, seed_of(source, serial), &status);
}

static void exchange(int thread) {
    const size_t sizes[] = {8, 200, job.largest, 0, 5000};
    void *outgoing = blank_buffer(job.largest), *incoming = blank_buffer(job.largest);
    for (int round = 0; round < job.count; round++)
        shift(outgoing, incoming, sizes[(round + thread) % LENGTH(sizes)], thread, round);
    free(outgoing);
    free(incoming);
}

/* As the first case, all the threads make first contact together. */
CASE(threads_exchange) { run_on_all_threads(exchange); }

/* One thread's munmap meets another's registration, often of the same addresses. */
static void churn(int thread) {
    for (int round = 0; round < job.count; round++) {
        size_t bytes = job.largest - (round + thread) % 4 * 4 * KIB;
        void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(mapped != MAP_FAILED);
        void *allocated = blank_buffer(bytes);
        shift(round % 2 ? mapped : allocated, round % 2 ? allocated : mapped, bytes, thread, round);
        munmap(mapped, bytes);
        free(allocated);
    }
}

CASE(threads_churn_memory) { run_on_all_threads(churn); }

/* Takes the place of a buffer's pages, or of the buffer, in a way that `choice` picks. */
static char *disturb(char *pages, size_t bytes, unsigned choice) {
    const int rights = PROT_READ | PROT_WRITE, fresh = MAP_PRIVATE | MAP_ANONYMOUS;
    const size_t page = sysconf(_SC_PAGESIZE), offset = choice / 8 % (bytes / page) * page;
    switch (choice % 8) {
    case 0:
    case 1: /* Another thread may get this address before the call has returned. */
        CHECK(syscall(SYS_munmap, pages, bytes) == 0);
        return (char *)syscall(SYS_mmap, NULL, bytes, rights, fresh, -1, 0);
    case 2:
        return mremap(mmap(NULL, bytes, rights, fresh, -1, 0), bytes, bytes,
                      MREMAP_MAYMOVE | MREMAP_FIXED, pages);
    case 3:
        CHECK(syscall(SYS_madvise, pages + offset, page, MADV_DONTNEED) == 0);
        return pages;
    case 4:
        CHECK(mmap(pages + offset, page, rights, fresh | MAP_FIXED, -1, 0) != MAP_FAILED);
        return pages;
    case 5:
        return mmap(pages, bytes, rights, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    default:
        return pages;
    }
}

/* SEED draws what each thread does to its buffers. The sizes must agree between ranks. */
static void disturb_and_exchange(int thread) {
    unsigned size_state = atoi(getenv("SEED")) * THREADS + thread;
    unsigned own_state = size_state * job.size + job.rank;
    char *mapped = mmap(NULL, job.largest, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int round = 0; round < job.count; round++) {
        size_t bytes = job.largest >> rand_r(&size_state) % 4;
        void *allocated = blank_buffer(bytes + rand_r(&own_state) % 2 * 3 * MIB / 2);
        bool sends_mapped = rand_r(&own_state) % 2;
        mapped = disturb(mapped, job.largest, rand_r(&own_state));
        CHECK(mapped != MAP_FAILED);
        shift(sends_mapped ? mapped : allocated, sends_mapped ? allocated : mapped, bytes, thread, round);
        free(allocated);
    }
    munmap(mapped, job.largest);
}

CASE(threads_disturb_memory) { run_on_all_threads(disturb_and_exchange); }

static char *contested;

static void *unmap_contested(void *unused) {
    CHECK(syscall(SYS_munmap, contested, job.largest) == 0);
    return unused;
}

/* This thread maps an address again, and sends from it, while the thread that has unmapped it is
 * still in that call. A real-time priority keeps whoever reads the kernel's events from running
 * first, on one CPU. */
CASE(reuse_an_address_before_munmap_returns) {
    const int rights = PROT_READ | PROT_WRITE, fresh = MAP_PRIVATE | MAP_ANONYMOUS;
    char *incoming = blank_buffer(job.largest);
    contested = mmap(NULL, job.largest, rights, fresh, -1, 0);
    for (int round = 0; round < job.count; round++) {
        pass_along(contested, incoming, job.largest, 2 * round);
        pthread_t thread;
        MPI_Request sending;
        CHECK(pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){1}) == 0);
        CHECK(pthread_create(&thread, NULL, unmap_contested, NULL) == 0);
        while (syscall(SYS_mmap, contested, job.largest, rights, fresh | MAP_FIXED_NOREPLACE, -1, 0) < 0)
            sched_yield();
        fill(contested, job.largest, seed_of(job.rank, 2 * round + 1));
        MPI_Isend(contested, job.largest, MPI_BYTE, job.next, 0, WORLD, &sending);
        CHECK(pthread_setschedparam(pthread_self(), SCHED_OTHER, &(struct sched_param){0}) == 0);
        receive_pattern(job.largest, 2 * round + 1, job.previous, 0);
        MPI_Wait(&sending, MPI_STATUS_IGNORE);
        pthread_join(thread, NULL);
    }
    munmap(contested, job.largest);
    free(incoming);
}

static MPI_Win shared_window;

/* Word 0 is a counter for all threads, and each thread has one more word to itself. */
static void update_next_rank(int thread) {
    for (int round = 0; round < job.count; round++) {
        int64_t one = 1, ticket, written = seed_of(job.rank, round * THREADS + thread), read;
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, job.next, 0, MPI_SUM, shared_window);
        MPI_Put(&written, 1, MPI_INT64_T, job.next, 1 + thread, 1, MPI_INT64_T, shared_window);
        MPI_Win_flush(job.next, shared_window);
        MPI_Get(&read, 1, MPI_INT64_T, job.next, 1 + thread, 1, MPI_INT64_T, shared_window);
        MPI_Win_flush(job.next, shared_window);
        CHECK_EQUAL(read, written);
    }
}

CASE(threads_share_a_window) {
    int64_t words[1 + THREADS] = {0};
    MPI_Win_create(words, sizeof words, sizeof *words, MPI_INFO_NULL, WORLD, &shared_window);
    MPI_Win_lock_all(0, shared_window);
    run_on_all_threads(update_next_rank);
    MPI_Win_unlock_all(shared_window);
    MPI_Win_free(&shared_window);
    CHECK_EQUAL(words[0], THREADS * job.count);
}
