/* Preloaded, it takes the place of Open MPI 5's null accelerator. Its memory is a range that faults
 * when it is touched, as a GPU's does, with the bytes kept in a second range. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MEMORY_BYTES = 64 << 20 };

/* How opal_accelerator_base_module_t begins. */
struct accelerator {
    int (*check_addr)(const void *address, int *device, uint64_t *flags);
    void *streams_and_events[4], *mem_copy_async;
    int (*mem_copy)(int, int, void *to, const void *from, size_t bytes, int type);
    int (*mem_move)(int, int, void *to, const void *from, size_t bytes, int type);
};

static char *memory, *shadow;
static size_t used_bytes;

static int is_ours(const void *address) { return (uintptr_t)address - (uintptr_t)memory < MEMORY_BYTES; }

static void *view_of(const void *address) {
    return is_ours(address) ? shadow + ((const char *)address - memory) : (void *)address;
}

static int check_address(const void *address, int *device, uint64_t *flags) {
    *device = *flags = 0;
    return is_ours(address);
}

static int copy(int to_device, int from_device, void *to, const void *from, size_t bytes, int type) {
    (void)to_device, (void)from_device, (void)type;
    memmove(view_of(to), view_of(from), bytes);
    return 0;
}

char *mock_accelerator_allocate(size_t bytes, char **view) {
    char *address = memory + used_bytes;
    used_bytes += bytes;
    if (used_bytes > MEMORY_BYTES) abort();
    *view = view_of(address);
    return address;
}

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *provided) {
    int status = PMPI_Init_thread(argc, argv, wanted, provided), flags = MAP_PRIVATE | MAP_ANONYMOUS;
    memory = mmap(NULL, MEMORY_BYTES, PROT_NONE, flags, -1, 0);
    shadow = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    struct accelerator *accelerator = dlsym(RTLD_DEFAULT, "opal_accelerator");
    accelerator->check_addr = check_address;
    accelerator->mem_copy = accelerator->mem_move = copy;
    return status;
}
