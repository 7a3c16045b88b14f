/* Buffers whose pages are replaced or shared with a child. A registration that outlived its pages
 * would send the old bytes, or receive into pages that the process no longer has. */
#include "cases.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { ROUNDS = 3 };

static char *map_at(void *address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    void *pages = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static void fill_hole(char *pages, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(pages, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == pages);
}

/* Some cases leave a hole at a buffer's address for a moment. The kernel would give that to any
 * other thread's mmap, unless it lies far below the rest. */
static char *map_apart(size_t bytes) {
    static uintptr_t next = (uintptr_t)1 << 36;
    char *pages = (char *)next;
    next += (bytes / MIB + 2) * MIB;
    fill_hole(pages, bytes);
    return pages;
}

typedef void replacement(char *pages, size_t bytes);

static void pass_and_replace_in(char *outgoing, char *incoming, replacement *replace) {
    size_t bytes = job.largest;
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

static void pass_and_replace(replacement *replace) {
    pass_and_replace_in(map_apart(job.largest), map_apart(job.largest), replace);
}

/* The new mapping replaces nothing, so munmap alone can warn the cache. */
static void unmap_and_map(char *pages, size_t bytes) {
    CHECK(munmap(pages, bytes) == 0);
    fill_hole(pages, bytes);
}

static void unmap_one_page(char *pages, size_t bytes) {
    unmap_and_map(pages + bytes / 2, sysconf(_SC_PAGESIZE));
}

static void map_over(char *pages, size_t bytes) { map_at(pages, bytes); }

static void move_away(char *pages, size_t bytes) {
    char *elsewhere = map_at(NULL, bytes);
    CHECK(mremap(pages, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
    fill_hole(pages, bytes);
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

static void unmap_by_system_call(char *pages, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(syscall(SYS_munmap, pages, bytes) == 0);
    CHECK(syscall(SYS_mmap, pages, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == (long)pages);
}

static void discard_by_system_call(char *pages, size_t bytes) {
    CHECK(syscall(SYS_madvise, pages, bytes, MADV_DONTNEED) == 0);
}

static void discard_locked(char *pages, size_t bytes) {
    CHECK(madvise(pages, bytes, MADV_DONTNEED_LOCKED) == 0);
}

static void discard_lazily(char *pages, size_t bytes) {
    CHECK(madvise(pages, bytes, MADV_FREE) == 0 && madvise(pages, bytes, MADV_PAGEOUT) == 0);
}

static void move_pages_away(char *pages, size_t bytes) {
    void *moved = mremap(pages, bytes, bytes, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    CHECK(moved != MAP_FAILED && munmap(moved, bytes) == 0);
}

/* No event tells of the segment's coming or going. A message from a part of the new mapping then
 * has all of it watched. */
static void attach_and_detach_segment(char *pages, size_t bytes) {
    attach_segment_over(pages, bytes);
    CHECK(shmdt(pages) == 0);
    fill_hole(pages, bytes);
    pass_along(pages, pages + bytes / 2, bytes / 2, 0);
}

CASE(remap_by_munmap) { pass_and_replace(unmap_and_map); }
CASE(remap_one_page) { pass_and_replace(unmap_one_page); }
CASE(remap_by_fixed_mmap) { pass_and_replace(map_over); }
CASE(remap_by_mremap_away) { pass_and_replace(move_away); }
CASE(remap_by_mremap_over) { pass_and_replace(move_over); }
CASE(remap_by_madvise) { pass_and_replace(discard); }
CASE(remap_by_shmat) { pass_and_replace(attach_segment_over); }
CASE(remap_by_shmdt) { pass_and_replace(attach_and_detach_segment); }
CASE(remap_by_raw_munmap) { pass_and_replace(unmap_by_system_call); }
CASE(remap_by_raw_madvise) { pass_and_replace(discard_by_system_call); }
CASE(remap_by_madvise_locked) { pass_and_replace(discard_locked); }
CASE(remap_by_madvise_free) { pass_and_replace(discard_lazily); }
CASE(remap_by_mremap_dontunmap) { pass_and_replace(move_pages_away); }

CASE(remap_by_raw_brk) {
    size_t page = sysconf(_SC_PAGESIZE);
    char *other = map_at(NULL, job.largest);
    for (int round = 0; round < ROUNDS; round++) {
        /* With room to spare, malloc has no reason to move the break meanwhile. */
        free(blank_buffer(100 * KIB));
        uintptr_t before = syscall(SYS_brk, 0), start = (before + page - 1) / page * page;
        CHECK((uintptr_t)syscall(SYS_brk, start + job.largest) == start + job.largest);
        pass_along((char *)start, other, job.largest, round);
        CHECK((uintptr_t)syscall(SYS_brk, 0) == start + job.largest);
        CHECK((uintptr_t)syscall(SYS_brk, before) == before);
    }
    munmap(other, job.largest);
}

CASE(remap_huge_pages) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB;
    char *pages = mmap(NULL, 2 * MIB, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED && job.largest <= MIB);
    for (int round = 0; round < 2 * ROUNDS; round++) {
        pass_along(pages, pages + MIB, job.largest, round);
        if (round % 2) discard(pages, 2 * MIB);
    }
    munmap(pages, 2 * MIB);
}

/* Both buffers are in this file. */
static int file;

static void pass_and_replace_in_file(int sharing, replacement *replace) {
    file = memfd_create("buffers", 0);
    CHECK(ftruncate(file, 2 * job.largest) == 0);
    char *pages = mmap(NULL, 2 * job.largest, PROT_READ | PROT_WRITE, sharing, file, 0);
    CHECK(pages != MAP_FAILED);
    pass_and_replace_in(pages, pages + job.largest, replace);
    close(file);
}

static void punch_hole(char *pages, size_t bytes) {
    (void)pages;
    CHECK(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 2 * bytes) == 0);
}

static void truncate_file(char *pages, size_t bytes) {
    (void)pages;
    CHECK(ftruncate(file, 0) == 0 && ftruncate(file, 2 * bytes) == 0);
}

static void remove_in_a_child(char *pages, size_t bytes) {
    int status;
    pid_t child = fork();
    if (child == 0) _exit(madvise(pages, bytes, MADV_REMOVE));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

CASE(remap_by_hole) { pass_and_replace_in_file(MAP_SHARED, punch_hole); }
CASE(remap_by_truncation) { pass_and_replace_in_file(MAP_SHARED, truncate_file); }
CASE(remap_by_private_truncation) { pass_and_replace_in_file(MAP_PRIVATE, truncate_file); }
CASE(remap_by_another_process) { pass_and_replace_in_file(MAP_SHARED, remove_in_a_child); }

static void pass_repeatedly(char *outgoing, char *incoming, size_t bytes) {
    for (int round = 0; round < job.count; round++) pass_along(outgoing, incoming, bytes, round);
}

/* From the second round on, the kernel would deny that the buffers are watched. */
CASE(reused_buffers_with_no_answer_from_the_kernel) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, UFFDIO_CONTINUE, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOENT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    char *outgoing = map_at(NULL, job.largest), *incoming = map_at(NULL, job.largest);
    pass_along(outgoing, incoming, job.largest, 0);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(steps), steps}) == 0);
    pass_repeatedly(outgoing, incoming, job.largest);
}

/* The mapping is another userfaultfd's, so its events would never reach the cache. */
CASE(remap_under_another_userfaultfd) {
    char *pages = map_at(NULL, 2 * job.largest);
    int other = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    struct uffdio_register request = {{(uintptr_t)pages, 2 * job.largest}, UFFDIO_REGISTER_MODE_WP, 0};
    CHECK(ioctl(other, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    CHECK(ioctl(other, UFFDIO_REGISTER, &request) == 0);
    pass_and_replace_in(pages, pages + job.largest, discard_by_system_call);
    close(other);
}

CASE(reused_shared_buffers) {
    int flags = MAP_SHARED | MAP_ANONYMOUS;
    char *pages = mmap(NULL, 2 * job.largest, PROT_READ | PROT_WRITE, flags, -1, 0);
    pass_repeatedly(pages, pages + job.largest, job.largest);
    munmap(pages, 2 * job.largest);
}

CASE(reused_static_and_stack_buffers) {
    /* The linker's name for the first of the zeroed variables, whose page is the file's. */
    extern char __bss_start[];
    static char zeroed[128 * KIB];
    char incoming[sizeof zeroed];
    for (int round = 0; round < job.count; round++)
        MPI_Sendrecv(__bss_start, sizeof zeroed, MPI_BYTE, job.next, 0, incoming, sizeof incoming,
                     MPI_BYTE, job.previous, 0, WORLD, MPI_STATUS_IGNORE);
    __asm__("" : : "r"(zeroed));
}

/* Each message leaves from pages that no earlier one covered. They stay mapped. */
CASE(many_buffers) {
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = map_at(NULL, job.count * page + job.largest), *incoming = map_at(NULL, job.largest);
    for (int i = 0; i < job.count; i++) pass_along(pages + i * page, incoming, job.largest, i);
}

/* Watching a part of a mapping would split it, and the kernel would then refuse to move it. */
CASE(grow_a_mapping_after_sending_a_part) {
    char *pages = map_at(NULL, 4 * job.largest);
    pass_along(pages + job.largest, pages + 2 * job.largest, job.largest, 0);
    pages = mremap(pages, 4 * job.largest, 400 * job.largest, MREMAP_MAYMOVE);
    CHECK(pages != MAP_FAILED);
    pass_along(pages + job.largest, pages + 2 * job.largest, job.largest, 1);
    munmap(pages, 400 * job.largest);
}

static size_t pinned_kib(void) {
    char line[256];
    size_t kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmPin: %zu", &kib);
    fclose(status);
    return kib;
}

/* Makes no MPI call after the munmap. */
CASE(freed_pages_are_unpinned) {
    char *pages = map_at(NULL, 2 * job.largest);
    pass_along(pages, pages + job.largest, job.largest, 0);
    size_t before_kib = pinned_kib();
    munmap(pages, 2 * job.largest);
    while (pinned_kib() + job.largest / KIB > before_kib) usleep(10000);
}

/* The child has a copy of each of its parent's descriptors, and outlives MPI_Finalize. */
CASE_OF_KIND(unmap_after_finalize_beside_a_child, BEFORE_INIT) {
    int pipe_ends[2];
    char *pages = map_at(NULL, 2 * job.largest);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &job.rank);
    job.next = job.previous = 1 - job.rank;
    pass_along(pages, pages + job.largest, job.largest, 0);
    CHECK(pipe(pipe_ends) == 0);
    if (fork() == 0) {
        close(pipe_ends[1]);
        _exit(read(pipe_ends[0], &(char){0}, 1));
    }
    MPI_Finalize();
    munmap(pages, 2 * job.largest);
    close(pipe_ends[1]);
    wait(NULL);
}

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
