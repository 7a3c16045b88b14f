/* Preloaded, it ends the process if any of the plug-in's own variables is registered. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *ibv_reg_mr(void *domain, void *address, size_t bytes, int access) {
    void *(*inner)(void *, void *, size_t, int) = dlsym(RTLD_NEXT, __func__);
    Dl_info owner;
    if (dladdr(address, &owner) && strstr(owner.dli_fname, "btl_verbs")) {
        fprintf(stderr, "%zu bytes of the plug-in are registered with access %#x\n", bytes, access);
        exit(EXIT_FAILURE);
    }
    return inner(domain, address, bytes, access);
}
