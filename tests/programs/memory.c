/* Buffers whose pages are replaced or shared with a child. A registration that outlived its pages
 * would send the old bytes, or receive into pages that the process no longer has. */
#include "cases.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/wait.h>

enum { ROUNDS = 3 };

static char *map_at(void *address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    void *pages = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static void pass_and_replace(void (*replace)(char *pages, size_t bytes)) {
    size_t bytes = job.largest;
    char *outgoing = map_at(NULL, bytes), *incoming = map_at(NULL, bytes);
    for (int round = 0; round < ROUNDS; round++) {
        if (round > 0) {
            replace(outgoing, bytes);
            replace(incoming, bytes);
        }
        pass_along(outgoing, incoming, bytes, round);
    }
    munmap(outgoing, bytes);
    munmap(incoming, bytes);
}

/* The new mapping replaces nothing, so munmap alone can warn the cache. */
static void unmap_and_map(char *pages, size_t bytes) {
    CHECK(munmap(pages, bytes) == 0);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(pages, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == pages);
}

static void unmap_one_page(char *pages, size_t bytes) {
    unmap_and_map(pages + bytes / 2, sysconf(_SC_PAGESIZE));
}

static void map_over(char *pages, size_t bytes) { map_at(pages, bytes); }

static void move_away(char *pages, size_t bytes) {
    char *elsewhere = map_at(NULL, bytes);
    CHECK(mremap(pages, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
    map_at(pages, bytes);
    munmap(elsewhere, bytes);
}

static void move_over(char *pages, size_t bytes) {
    CHECK(mremap(map_at(NULL, bytes), bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages);
}

static void discard(char *pages, size_t bytes) { CHECK(madvise(pages, bytes, MADV_DONTNEED) == 0); }

static void attach_segment_over(char *pages, size_t bytes) {
    int segment = shmget(IPC_PRIVATE, bytes, 0600);
    CHECK(segment >= 0);
    void *attached = shmat(segment, pages, SHM_REMAP);
    shmctl(segment, IPC_RMID, NULL);
    CHECK(attached == pages);
}

CASE(remap_by_munmap) { pass_and_replace(unmap_and_map); }
CASE(remap_one_page) { pass_and_replace(unmap_one_page); }
CASE(remap_by_fixed_mmap) { pass_and_replace(map_over); }
CASE(remap_by_mremap_away) { pass_and_replace(move_away); }
CASE(remap_by_mremap_over) { pass_and_replace(move_over); }
CASE(remap_by_madvise) { pass_and_replace(discard); }
CASE(remap_by_shmat) { pass_and_replace(attach_segment_over); }

/* The child reads the buffer in flight and the heap beside it. */
static void fork_a_reader(const void *outgoing, size_t bytes, uint64_t seed) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        verify(outgoing, bytes, seed);
        free(blank_buffer(bytes));
        _exit(EXIT_SUCCESS);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK_EQUAL(status, 0);
}

static void read_from_a_shell(void) {
    char line[16];
    FILE *output = popen("echo child", "r");
    CHECK(output != NULL && fgets(line, sizeof line, output) != NULL);
    CHECK(strcmp(line, "child\n") == 0 && pclose(output) == 0);
}

/* The buffers are reused, so later rounds rely on registrations made before a fork. */
CASE(children_during_transfers) {
    size_t bytes = job.largest;
    void *outgoing = blank_buffer(bytes), *incoming = blank_buffer(bytes);
    for (int round = 0; round < 6; round++) {
        MPI_Request receive, send;
        MPI_Status status;
        fill(outgoing, bytes, seed_of(job.rank, round));
        MPI_Irecv(incoming, bytes, MPI_BYTE, job.previous, 0, WORLD, &receive);
        MPI_Isend(outgoing, bytes, MPI_BYTE, job.next, 0, WORLD, &send);
        if (round % 3 == 0) fork_a_reader(outgoing, bytes, seed_of(job.rank, round));
        if (round % 3 == 1) CHECK_EQUAL(WEXITSTATUS(system("exit 7")), 7);
        if (round % 3 == 2) read_from_a_shell();
        MPI_Wait(&receive, &status);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        verify_message(incoming, bytes, seed_of(job.previous, round), &status);
    }
    free(outgoing);
    free(incoming);
}
