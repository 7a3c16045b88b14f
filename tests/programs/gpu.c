/* Buffers on the accelerator that tests/jobs/files/mock_accelerator.c imitates. The CPU cannot touch
 * one, but can reach its bytes through a view. */
#include "cases.h"

#include <dlfcn.h>
#include <sys/mman.h>

struct buffer {
    char *address, *view;
};

static struct buffer allocate(bool is_on_gpu, size_t bytes) {
    struct buffer buffer;
    if (is_on_gpu) {
        char *(*on_gpu)(size_t, char **) = dlsym(RTLD_DEFAULT, "mock_accelerator_allocate");
        CHECK(on_gpu != NULL);
        buffer.address = on_gpu(bytes, &buffer.view);
    } else {
        buffer.address = buffer.view = malloc(bytes);
    }
    memset(buffer.view, BLANK, bytes);
    return buffer;
}

CASE(gpu_messages) {
    for (size_t bytes = 16; bytes <= job.largest; bytes *= 16) {
        for (int sides = 1; sides < 4; sides++) {
            struct buffer outgoing = allocate(sides & 1, bytes), incoming = allocate(sides & 2, bytes);
            fill(outgoing.view, bytes, seed_of(job.rank, sides));
            MPI_Sendrecv(outgoing.address, bytes, MPI_BYTE, job.next, 0, incoming.address, bytes,
                         MPI_BYTE, job.previous, 0, WORLD, MPI_STATUS_IGNORE);
            verify(incoming.view, bytes, seed_of(job.previous, sides));
        }
    }
}

static void put_and_get(struct buffer from, struct buffer to, size_t bytes) {
    char *memory = blank_buffer(bytes);
    MPI_Win window;
    MPI_Win_create(memory, bytes, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(from.address, bytes, MPI_BYTE, job.next, 0, bytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Get(to.address, bytes, MPI_BYTE, job.next, 0, bytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    verify(memory, bytes, seed_of(job.previous, bytes));
    verify(to.view, bytes, seed_of(job.rank, bytes));
    MPI_Win_free(&window);
    free(memory);
}

CASE(gpu_puts_and_gets) {
    for (size_t bytes = 16; bytes <= job.largest; bytes *= 16) {
        struct buffer from = allocate(true, bytes);
        fill(from.view, bytes, seed_of(job.rank, bytes));
        put_and_get(from, allocate(true, bytes), bytes);
    }
}

/* To Open MPI 4.1 a GPU's buffer is just an address that the CPU cannot read. */
CASE(put_from_an_unannounced_gpu) {
    char *address = mmap(NULL, job.largest, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    put_and_get((struct buffer){address, NULL}, allocate(false, job.largest), job.largest);
}
