/* Preloaded, it makes Open MPI look differently configured. OTHER_LAYOUT names a class whose objects
 * are to be larger, or is `convertor_fields`, for a convertor of the usual size with other fields. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* opal_class_t. */
struct class {
    void *name, *parent, *constructor, *destructor;
    int is_initialized, depth;
    void *constructors, *destructors;
    size_t object_bytes;
};

__attribute__((constructor)) static void grow_class(void) {
    struct class *class = dlsym(RTLD_DEFAULT, getenv("OTHER_LAYOUT"));
    if (class != NULL) class->object_bytes += 16;
}

int opal_convertor_prepare_for_send(void *convertor, void *type, size_t count, const char *buffer) {
    int (*inner)(void *, void *, size_t, const char *) = dlsym(RTLD_NEXT, __func__);
    Dl_info caller;
    int differs = strcmp(getenv("OTHER_LAYOUT"), "convertor_fields") == 0 &&
                  dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "btl_verbs");
    return inner(convertor, type, count, buffer + differs);
}
