/* Every rank, the owner too, updates words on rank 0. The totals must be exact. */
#include "cases.h"

enum { OWNER = 0, WORDS = 64 };

struct words {
    MPI_Win window;
    int64_t *memory;
};

/* Open MPI does an update under a lock unless it is told that each has one element. */
static struct words create_words(bool single_elements) {
    struct words words = {.memory = calloc(WORDS, sizeof(int64_t))};
    MPI_Info info;
    MPI_Info_create(&info);
    if (single_elements) MPI_Info_set(info, "acc_single_intrinsic", "true");
    MPI_Win_create(words.memory, WORDS * sizeof(int64_t), sizeof(int64_t), info, WORLD,
                   &words.window);
    MPI_Info_free(&info);
    return words;
}

/* Word `i` must have reached `i + 1` for each update of each rank. */
static void verify_totals_and_free(struct words words, int used) {
    MPI_Win_free(&words.window);
    for (int i = 0; i < WORDS; i++) {
        int64_t total = (int64_t)job.size * job.count * (i + 1);
        CHECK_EQUAL(words.memory[i], job.rank == OWNER && i < used ? total : 0);
    }
    free(words.memory);
}

static int64_t fetch_and(MPI_Op operation, int64_t operand, int target, int word, MPI_Win window) {
    int64_t before;
    MPI_Fetch_and_op(&operand, &before, MPI_INT64_T, target, word, operation, window);
    MPI_Win_flush(target, window);
    return before;
}

static int64_t compare_and_swap(int64_t expected, int64_t value, int target, MPI_Win window) {
    int64_t before;
    MPI_Compare_and_swap(&value, &expected, &before, MPI_INT64_T, target, 0, window);
    MPI_Win_flush(target, window);
    return before;
}

/* Each ticket must be drawn exactly once. */
static void draw_tickets(bool single_elements) {
    int tickets = job.size * job.count, *draws = calloc(tickets, sizeof *draws);
    struct words words = create_words(single_elements);
    MPI_Win_lock_all(0, words.window);
    for (int i = 0; i < job.count; i++) {
        int64_t ticket = fetch_and(MPI_SUM, 1, OWNER, 0, words.window);
        CHECK(ticket >= 0 && ticket < tickets);
        draws[ticket]++;
    }
    MPI_Win_unlock_all(words.window);
    MPI_Allreduce(MPI_IN_PLACE, draws, tickets, MPI_INT, MPI_SUM, WORLD);
    for (int ticket = 0; ticket < tickets; ticket++) CHECK_EQUAL(draws[ticket], 1);
    verify_totals_and_free(words, 1);
    free(draws);
}

CASE(fetch_and_add) { draw_tickets(true); }

CASE(fetch_and_add_under_lock) { draw_tickets(false); }

static void count_by_swapping(MPI_Win window) {
    MPI_Win_lock_all(0, window);
    int64_t guess = 0;
    for (int increments = 0; increments < job.count;) {
        int64_t before = compare_and_swap(guess, guess + 1, OWNER, window);
        if (before == guess) increments++;
        guess = before == guess ? guess + 1 : before;
    }
    MPI_Win_unlock_all(window);
}

CASE(compare_and_swap) {
    struct words words = create_words(true);
    count_by_swapping(words.window);
    verify_totals_and_free(words, 1);
}

/* Ranks of one host map each other's part of such a window, and Open MPI then passes no key. */
CASE(compare_and_swap_in_allocated_window) {
    int64_t *word;
    MPI_Win window;
    MPI_Win_allocate(sizeof *word, sizeof *word, MPI_INFO_NULL, WORLD, &word, &window);
    *word = 0;
    MPI_Barrier(WORLD);
    count_by_swapping(window);
    MPI_Barrier(WORLD);
    CHECK_EQUAL(*word, job.rank == OWNER ? job.size * job.count : 0);
    MPI_Win_free(&window);
}

CASE(accumulate) {
    int64_t steps[WORDS];
    for (int i = 0; i < WORDS; i++) steps[i] = i + 1;
    struct words words = create_words(false);
    MPI_Win_fence(0, words.window);
    for (int i = 0; i < job.count; i++)
        MPI_Accumulate(steps, WORDS, MPI_INT64_T, OWNER, 0, WORDS, MPI_INT64_T, MPI_SUM,
                       words.window);
    MPI_Win_fence(0, words.window);
    verify_totals_and_free(words, WORDS);
}

/* A get and a put, atomic only if the lock excludes. */
CASE(exclusive_lock) {
    struct words words = create_words(false);
    for (int i = 0; i < job.count; i++) {
        int64_t value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, OWNER, 0, words.window);
        MPI_Get(&value, 1, MPI_INT64_T, OWNER, 0, 1, MPI_INT64_T, words.window);
        MPI_Win_flush(OWNER, words.window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, OWNER, 0, 1, MPI_INT64_T, words.window);
        MPI_Win_unlock(OWNER, words.window);
    }
    verify_totals_and_free(words, 1);
}

/* Verbs has none of these, so the transport must decline them in a way that Open MPI survives. */
CASE(other_operations) {
    struct words words = create_words(false);
    MPI_Win window = words.window;
    MPI_Win_lock_all(0, window);
    CHECK_EQUAL(fetch_and(MPI_REPLACE, 12, job.next, 0, window), 0);
    CHECK_EQUAL(fetch_and(MPI_BOR, 3, job.next, 0, window), 12);
    CHECK_EQUAL(fetch_and(MPI_MIN, -5, job.next, 0, window), 15);
    CHECK_EQUAL(fetch_and(MPI_PROD, 7, job.next, 0, window), -5);
    CHECK_EQUAL(fetch_and(MPI_NO_OP, 0, job.next, 0, window), -35);
    int32_t narrow = -1, narrow_before;
    double real = 0.5, real_before;
    for (int i = 0; i < 3; i++) {
        MPI_Fetch_and_op(&narrow, &narrow_before, MPI_INT32_T, job.next, 1, MPI_SUM, window);
        MPI_Fetch_and_op(&real, &real_before, MPI_DOUBLE, job.next, 2, MPI_SUM, window);
        MPI_Win_flush(job.next, window);
        CHECK(narrow_before == -i && real_before == 0.5 * i);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    const int32_t halves[] = {-3, 0};
    CHECK(memcmp(&words.memory[1], halves, sizeof halves) == 0);
    free(words.memory);
}

/* A device ends the connection over an atomic on such a word, so these must be declined too. */
CASE(unaligned_word) {
    enum { OFFSET = 3 };
    int64_t memory[2] = {0}, step = 5, before, total;
    MPI_Win window;
    MPI_Win_create(memory, sizeof memory, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < job.count; i++) fetch_and(MPI_SUM, step, OWNER, OFFSET, window);
    MPI_Barrier(WORLD);
    total = step * job.count * job.size;
    MPI_Compare_and_swap(&total, &total, &before, MPI_INT64_T, OWNER, OFFSET, window);
    MPI_Win_unlock_all(window);
    CHECK_EQUAL(before, total);
    MPI_Win_free(&window);
}

/* The owner makes no MPI call until its own memory shows that every other rank is done. */
CASE(target_computes) {
    enum { TICKETS, FINISHED, FIRST_SLOT };
    CHECK(FIRST_SLOT + job.size <= WORDS);
    struct words words = create_words(true);
    if (job.rank == OWNER) {
        while (__atomic_load_n(&words.memory[FINISHED], __ATOMIC_ACQUIRE) < job.size - 1)
            usleep(1000);
        CHECK_EQUAL(words.memory[TICKETS], (job.size - 1) * job.count);
        for (int rank = 1; rank < job.size; rank++)
            verify(&words.memory[FIRST_SLOT + rank], sizeof(int64_t), seed_of(rank, 0));
    } else {
        int64_t written, read;
        int slot = FIRST_SLOT + job.rank;
        fill(&written, sizeof written, seed_of(job.rank, 0));
        MPI_Win_lock(MPI_LOCK_SHARED, OWNER, 0, words.window);
        MPI_Put(&written, 1, MPI_INT64_T, OWNER, slot, 1, MPI_INT64_T, words.window);
        MPI_Win_flush(OWNER, words.window);
        MPI_Get(&read, 1, MPI_INT64_T, OWNER, slot, 1, MPI_INT64_T, words.window);
        MPI_Win_flush(OWNER, words.window);
        CHECK_EQUAL(read, written);
        for (int i = 0; i < job.count; i++) fetch_and(MPI_SUM, 1, OWNER, TICKETS, words.window);
        fetch_and(MPI_SUM, 1, OWNER, FINISHED, words.window);
        MPI_Win_unlock(OWNER, words.window);
    }
    MPI_Win_free(&words.window);
    free(words.memory);
}
