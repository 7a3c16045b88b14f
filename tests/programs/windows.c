/* Puts and gets on every kind of window, under every kind of synchronisation. */
#include "cases.h"

#include <sys/mman.h>

struct window {
    MPI_Win handle;
    char *memory;
    MPI_Aint next_base; /* Where the next rank's memory starts: an address, if it is dynamic. */
};

enum synchronisation { FENCE, POST_START, EXCLUSIVE_LOCK, SHARED_LOCK, FLUSH, REQUEST, MODES };

static MPI_Group group_of(int rank) {
    MPI_Group world, group;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &rank, &group);
    MPI_Group_free(&world);
    return group;
}

static void open_epoch(MPI_Win window, enum synchronisation mode) {
    if (mode == FENCE) {
        MPI_Win_fence(0, window);
    } else if (mode == POST_START) {
        MPI_Group origin = group_of(job.previous), target = group_of(job.next);
        MPI_Win_post(origin, 0, window);
        MPI_Win_start(target, 0, window);
        MPI_Group_free(&origin);
        MPI_Group_free(&target);
    } else {
        MPI_Barrier(WORLD);
        if (mode == EXCLUSIVE_LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, job.next, 0, window);
        if (mode == SHARED_LOCK) MPI_Win_lock(MPI_LOCK_SHARED, job.next, 0, window);
        if (mode == FLUSH || mode == REQUEST) MPI_Win_lock_all(0, window);
    }
}

/* Afterwards, every rank's operations are complete at both ends. */
static void close_epoch(MPI_Win window, enum synchronisation mode) {
    if (mode == FENCE) {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    } else if (mode == POST_START) {
        MPI_Win_complete(window);
        MPI_Win_wait(window);
    } else {
        if (mode == EXCLUSIVE_LOCK || mode == SHARED_LOCK) MPI_Win_unlock(job.next, window);
        if (mode == FLUSH || mode == REQUEST) MPI_Win_unlock_all(window);
        MPI_Barrier(WORLD);
    }
}

static void put_to_next(const struct window *window, enum synchronisation mode, size_t offset,
                        size_t bytes) {
    MPI_Aint target = window->next_base + offset;
    void *source = filled_buffer(bytes, seed_of(job.rank, bytes + mode));
    memset(window->memory, BLANK, offset + bytes + 1);
    open_epoch(window->handle, mode);
    if (mode == REQUEST) {
        MPI_Request request;
        MPI_Rput(source, bytes, MPI_BYTE, job.next, target, bytes, MPI_BYTE, window->handle,
                 &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        memset(source, 0, bytes);
    } else {
        MPI_Put(source, bytes, MPI_BYTE, job.next, target, bytes, MPI_BYTE, window->handle);
    }
    if (mode == FLUSH) {
        MPI_Win_flush(job.next, window->handle);
        MPI_Barrier(WORLD);
        MPI_Win_sync(window->handle);
        verify(window->memory + offset, bytes, seed_of(job.previous, bytes + mode));
    }
    close_epoch(window->handle, mode);
    verify_blank(window->memory, offset);
    verify(window->memory + offset, bytes, seed_of(job.previous, bytes + mode));
    verify_blank(window->memory + offset + bytes, 1);
    free(source);
}

static void get_from_next(const struct window *window, enum synchronisation mode, size_t offset,
                          size_t bytes) {
    MPI_Aint target = window->next_base + offset;
    char *result = blank_buffer(bytes + 1);
    fill(window->memory + offset, bytes, seed_of(job.rank, bytes + MODES + mode));
    open_epoch(window->handle, mode);
    if (mode == REQUEST) {
        MPI_Request request;
        MPI_Rget(result, bytes, MPI_BYTE, job.next, target, bytes, MPI_BYTE, window->handle,
                 &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Get(result, bytes, MPI_BYTE, job.next, target, bytes, MPI_BYTE, window->handle);
    }
    if (mode == FLUSH) MPI_Win_flush_local(job.next, window->handle);
    if (mode != FLUSH && mode != REQUEST) close_epoch(window->handle, mode);
    verify(result, bytes, seed_of(job.next, bytes + MODES + mode));
    verify_blank(result + bytes, 1);
    if (mode == FLUSH || mode == REQUEST) close_epoch(window->handle, mode);
    free(result);
}

static void put_and_get_in_every_mode(const struct window *window) {
    const size_t offset = 3, sizes[] = {1, 1000, job.largest - offset - 1};
    for (enum synchronisation mode = FENCE; mode < MODES; mode++) {
        for (size_t i = 0; i < LENGTH(sizes); i++) {
            put_to_next(window, mode, offset, sizes[i]);
            get_from_next(window, mode, offset, sizes[i]);
        }
    }
}

CASE(created_window) {
    struct window window = {.memory = blank_buffer(job.largest)};
    MPI_Win_create(window.memory, job.largest, 1, MPI_INFO_NULL, WORLD, &window.handle);
    put_and_get_in_every_mode(&window);
    MPI_Win_free(&window.handle);
    free(window.memory);
}

CASE(allocated_window) {
    struct window window = {0};
    MPI_Win_allocate(job.largest, 1, MPI_INFO_NULL, WORLD, &window.memory, &window.handle);
    put_and_get_in_every_mode(&window);
    MPI_Win_free(&window.handle);
}

/* Each rank puts into every window, its own included, in that window's unit. */
CASE(windows_of_different_units) {
    const int unit = 8 << job.rank % 3;
    const int64_t mark = job.rank + 1;
    for (int is_uneven = 0; is_uneven < 2; is_uneven++) {
        const MPI_Aint bytes = 32 * job.size + is_uneven * job.rank;
        char *memory;
        MPI_Win window;
        MPI_Win_allocate(bytes, unit, MPI_INFO_NULL, WORLD, &memory, &window);
        memset(memory, 0, bytes);
        MPI_Win_fence(0, window);
        for (int target = 0; target < job.size; target++) {
            MPI_Put(&mark, 1, MPI_INT64_T, target, job.rank, 1, MPI_INT64_T, window);
        }
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        for (int origin = 0; origin < job.size; origin++) {
            CHECK_EQUAL(*(int64_t *)(memory + origin * unit), origin + 1);
        }
#if OMPI_MAJOR_VERSION >= 6
        int found_unit;
        MPI_Aint found_bytes;
        void *found;
        MPI_Win_shared_query(window, job.rank, &found_bytes, &found_unit, &found);
        CHECK(found == memory && found_bytes == bytes && found_unit == unit);
        MPI_Win_shared_query(window, MPI_PROC_NULL, &found_bytes, &found_unit, &found);
        CHECK_EQUAL(found_bytes, 0);
#endif
        MPI_Win_free(&window);
    }
}

/* For ranks on one host. */
CASE(shared_window) {
    struct window window = {0};
    MPI_Win_allocate_shared(job.largest, 1, MPI_INFO_NULL, WORLD, &window.memory, &window.handle);
    put_and_get_in_every_mode(&window);
    MPI_Win_free(&window.handle);
}

CASE(dynamic_window) {
    struct window window = {.memory = blank_buffer(job.largest)};
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window.handle);
    MPI_Win_attach(window.handle, window.memory, job.largest);
    MPI_Aint base;
    MPI_Get_address(window.memory, &base);
    MPI_Sendrecv(&base, 1, MPI_AINT, job.previous, 0, &window.next_base, 1, MPI_AINT, job.next, 0,
                 WORLD, MPI_STATUS_IGNORE);
    put_and_get_in_every_mode(&window);
    MPI_Barrier(WORLD);
    MPI_Win_detach(window.handle, window.memory);
    MPI_Win_free(&window.handle);
    free(window.memory);
}

/* Every rank updates one counter, while its owner keeps attaching and detaching other memory. */
CASE(dynamic_window_that_changes) {
    int64_t *counter = calloc(1, 4 * KIB), one = 1, ticket;
    MPI_Aint address;
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, counter, sizeof *counter);
    MPI_Get_address(counter, &address);
    MPI_Bcast(&address, 1, MPI_AINT, 0, WORLD);
    for (int i = 0; i < job.count; i++) {
        void *other = blank_buffer(job.largest);
        MPI_Win_attach(window, other, job.largest);
        MPI_Barrier(WORLD);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, address, MPI_SUM, window);
        MPI_Win_unlock(0, window);
        MPI_Barrier(WORLD);
        MPI_Win_detach(window, other);
        free(other);
    }
    CHECK_EQUAL(*counter, job.rank == 0 ? job.count * job.size : 0);
    MPI_Win_detach(window, counter);
    MPI_Win_free(&window);
    free(counter);
}

/* A program's own lock, used just as osc/rdma uses the one on a dynamic window's regions. */
CASE(lock_word_that_looks_like_osc_rdmas) {
    uint64_t words[3] = {0}, unlocked = 0, locked = 1ull << 63, one = 1, old;
    MPI_Win window;
    MPI_Win_create(words, sizeof words, sizeof *words, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, job.next, 0, window);
    MPI_Compare_and_swap(&locked, &unlocked, &old, MPI_UINT64_T, job.next, 0, window);
    MPI_Win_flush(job.next, window);
    MPI_Get(&old, 1, MPI_UINT64_T, job.next, 2, 1, MPI_UINT64_T, window);
    MPI_Win_flush(job.next, window);
    MPI_Fetch_and_op(&one, &old, MPI_UINT64_T, job.next, 0, MPI_SUM, window);
    MPI_Win_unlock(job.next, window);
    CHECK(old == locked);
    MPI_Win_free(&window);
}

static void get_from_protected_window(int protection) {
    char *table = mmap(NULL, job.largest, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *copy = blank_buffer(job.largest);
    fill(table, job.largest, seed_of(job.rank, 0));
    CHECK(mprotect(table, job.largest, protection) == 0);
    MPI_Win window;
    MPI_Win_create(table, job.largest, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock(MPI_LOCK_SHARED, job.next, 0, window);
    MPI_Get(copy, job.largest, MPI_BYTE, job.next, 0, job.largest, MPI_BYTE, window);
    MPI_Win_unlock(job.next, window);
    verify(copy, job.largest, seed_of(job.next, 0));
    MPI_Win_free(&window);
    munmap(table, job.largest);
    free(copy);
}

CASE(read_only_window) { get_from_protected_window(PROT_READ); }
CASE(unreadable_window) { get_from_protected_window(PROT_NONE); }

/* Against the standard, but common, and harmless while nobody uses the window. */
CASE(memory_freed_before_its_window) {
    char *memory = mmap(NULL, job.largest, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Win window;
    MPI_Win_create(memory, job.largest, 1, MPI_INFO_NULL, WORLD, &window);
    munmap(memory, job.largest);
    MPI_Win_free(&window);
}

/* Each block of the type is an operation of its own, so one epoch has `count` of them in flight. */
CASE(strided_window_access) {
    enum { BLOCK_BYTES = 20, STRIDE = 32 };
    size_t packed_bytes = (size_t)job.count * BLOCK_BYTES;
    char *memory = blank_buffer(job.count * STRIDE), *result = blank_buffer(packed_bytes);
    char *source = filled_buffer(packed_bytes, seed_of(job.rank, 0));
    char *expected = filled_buffer(packed_bytes, seed_of(job.previous, 0));
    MPI_Datatype strided;
    MPI_Type_vector(job.count, BLOCK_BYTES, STRIDE, MPI_BYTE, &strided);
    MPI_Type_commit(&strided);
    MPI_Win window;
    MPI_Win_create(memory, job.count * STRIDE, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(source, packed_bytes, MPI_BYTE, job.next, 0, 1, strided, window);
    MPI_Win_fence(0, window);
    MPI_Get(result, packed_bytes, MPI_BYTE, job.next, 0, 1, strided, window);
    MPI_Win_fence(0, window);
    verify(result, packed_bytes, seed_of(job.rank, 0));
    for (int i = 0; i < job.count; i++) {
        CHECK(memcmp(memory + i * STRIDE, expected + i * BLOCK_BYTES, BLOCK_BYTES) == 0);
        verify_blank(memory + i * STRIDE + BLOCK_BYTES, STRIDE - BLOCK_BYTES);
    }
    MPI_Win_free(&window);
    MPI_Type_free(&strided);
    free(memory);
    free(result);
    free(source);
    free(expected);
}
