/* Open MPI's memory hooks, and its accelerators. */

#include "symbols.h"

#include "opal/mca/base/mca_base_framework.h"
#include "opal/memoryhooks/memory.h"
#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/accelerator/accelerator.h"
#endif

static void release_memory(void *base, size_t count, void *unused, bool is_from_allocator)
{
    (void) unused;
    (void) is_from_allocator;
    glue_hooks.release_memory(base, count);
}

bool glue_open_memory_hooks(void)
{
    mca_base_framework_t *framework = glue_symbol("opal_memory_base_framework");
    if (OPAL_SUCCESS != mca_base_framework_open(framework, 0)) {
        return false;
    }
    if (OPAL_SUCCESS != opal_mem_hooks_register_release(release_memory, NULL)) {
        mca_base_framework_close(framework);
        return false;
    }
    return true;
}

void glue_close_memory_hooks(void)
{
    opal_mem_hooks_unregister_release(release_memory);
    mca_base_framework_close(glue_symbol("opal_memory_base_framework"));
}

#if OPAL_MAJOR_VERSION >= 5
static const opal_accelerator_base_module_t *accelerator(void)
{
    static const opal_accelerator_base_module_t *_Atomic found;
    if (NULL == found) {
        found = &VARIABLE(opal_accelerator);
    }
    return found;
}

bool glue_is_on_accelerator(const void *address)
{
    int device;
    uint64_t flags;
    return accelerator()->check_addr(address, &device, &flags) > 0;
}

bool glue_accelerator_copy(void *to, const void *from, size_t bytes)
{
    return OPAL_SUCCESS
           == accelerator()->mem_copy(MCA_ACCELERATOR_NO_DEVICE_ID, MCA_ACCELERATOR_NO_DEVICE_ID, to,
                                      from, bytes, MCA_ACCELERATOR_TRANSFER_UNSPEC);
}
#else
/* 4.1 has no accelerator framework to ask. */
bool glue_is_on_accelerator(const void *address)
{
    (void) address;
    return false;
}

bool glue_accelerator_copy(void *to, const void *from, size_t bytes)
{
    (void) to;
    (void) from;
    (void) bytes;
    return false;
}
#endif
