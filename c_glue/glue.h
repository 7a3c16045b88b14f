/* Open MPI's macros, inline functions and version differences, as plain functions. No policy. */

#pragma once

#include "opal_config.h"

#if OPAL_MAJOR_VERSION >= 5
#undef MCA_threads_base_include_HEADER
#undef MCA_threads_mutex_base_include_HEADER
#undef MCA_threads_tsd_base_include_HEADER
#define MCA_threads_base_include_HEADER "missing_threads.h"
#define MCA_threads_mutex_base_include_HEADER "missing_threads.h"
#define MCA_threads_tsd_base_include_HEADER "missing_threads.h"
#endif

#if OPAL_MAJOR_VERSION >= 6
/* The convertor's header leads to this one, which needs all of the MPI layer's. */
#define OMPI_INFO_MEMKIND_H
typedef struct ompi_memkind_t ompi_memkind_t;
#endif

#include "opal/constants.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/mca/btl/btl.h"
#include "opal/mca/rcache/rcache.h"

#include "offered.h"

enum {
    GLUE_MAJOR = OPAL_MAJOR_VERSION,
    GLUE_MINOR = OPAL_MINOR_VERSION,
    GLUE_RELEASE = OPAL_RELEASE_VERSION,
    GLUE_MCA_MAJOR = MCA_BASE_VERSION_MAJOR,
    GLUE_MCA_MINOR = MCA_BASE_VERSION_MINOR,
    GLUE_BTL_MAJOR = 3,
    GLUE_CONVERTOR_NO_OP = CONVERTOR_NO_OP,
#if OPAL_MAJOR_VERSION >= 5
    GLUE_BTL_MINOR = 3,
    GLUE_CONVERTOR_ACCELERATOR = CONVERTOR_ACCELERATOR,
    /* Tells osc/rdma that a put's callback means that the data is at the target. */
    GLUE_FLAG_REMOTE_COMPLETION = MCA_BTL_FLAGS_RDMA_REMOTE_COMPLETION,
#else
    GLUE_BTL_MINOR = 1,
    GLUE_CONVERTOR_ACCELERATOR = CONVERTOR_CUDA,
    GLUE_FLAG_REMOTE_COMPLETION = 0,
#endif
};

/* Safe with any Open MPI. Call it first: it makes Open MPI's symbols visible and keeps the hooks.
 * Returns the running version, or NULL if there is none. */
const char *glue_attach(const GlueHooks *hooks);

/* Parameters are safe with any Open MPI too. `storage` holds the default, and outlives the job.
 * A level of 0 hides the variable from all but `ompi_info --internal`. */
void glue_register_parameter(const mca_base_component_t *component, const char *name,
                             const char *help, int level, char **storage);

/* What `ompi_info --parsable` would print of a variable, to be freed, or NULL if there is none. */
char *glue_dump_variable(const char *full_name);

/* The same for a variable of text that is registered only for this call. `name` may be NULL. */
char *glue_dump_new_variable(const char *project, const char *framework, const char *name);

/* The rest needs the right Open MPI. */

void glue_register_counter(const mca_base_component_t *component, const char *name,
                           const char *help, bool is_level, size_t index);
int glue_verbosity(void);
GlueProcess glue_own_process(void);
GlueRuntime glue_runtime(void);
/* The job's session directory on this host, or NULL. */
const char *glue_job_directory(void);
bool glue_yields_when_idle(void);
void glue_poll_often(int (*progress)(void));

/* Whether Open MPI has loaded another BTL component, and a way to keep that from starting. */
bool glue_has_btl(const char *name);
void glue_skip_btl(const char *name);

int glue_publish(char *key, const uint8_t *bytes, size_t count);

/* What a process has published, to be freed, or NULL. May block. */
uint8_t *glue_fetch(GlueName name, const char *key, size_t *count);

GlueName glue_proc_name(const struct opal_proc_t *proc);
bool glue_proc_is_like_us(const struct opal_proc_t *proc);
int glue_proc_references(const struct opal_proc_t *proc);
/* Under ULFM, false once Open MPI has heard of the process's death. */
bool glue_proc_is_active(const struct opal_proc_t *proc);
struct opal_proc_t *glue_proc_named(GlueName name);
/* To be freed. */
char *glue_proc_host(const struct opal_proc_t *proc);
void glue_mark_reachable(struct opal_bitmap_t *reachable, int index);

/* Returns how many bytes it packed. */
size_t glue_pack(struct opal_convertor_t *convertor, uint8_t *into, size_t count);

/* Who receives each tag's messages. There are MCA_BTL_TAG_MAX. */
extern mca_btl_active_message_callback_t *glue_triggers;

/* Whether several threads may be inside Open MPI at once. */
extern bool *glue_uses_threads;

/* layouts.c: what the glue assumes of Open MPI's structures. */

/* Whether they have the sizes that these headers give them. Safe with any Open MPI. */
bool glue_sizes_match(void);

/* Whether the fields that `sendi` reads of a convertor are where we expect. Needs the runtime. */
bool glue_convertor_matches(void);

/* ob1.c: ob1's private structures. */

/* Whether glue_receive_room can find a request's convertor. */
bool glue_requests_match(void);

/* Whether the last argument of a put or get, which is NULL or an object, says that ob1 made it. */
bool glue_is_ob1_fragment(const void *data);

/* How many bytes the receive buffer has left at a fragment's offset, or -1 if `fragment` is not
 * ob1's fragment for that address and length. */
ptrdiff_t glue_receive_room(const void *fragment, const void *local_address, size_t bytes);

/* memory.c: Open MPI's memory hooks, and its accelerators. */

/* False if this Open MPI has no hooks. */
bool glue_open_memory_hooks(void);
void glue_close_memory_hooks(void);

bool glue_is_on_accelerator(const void *address);
bool glue_accelerator_copy(void *to, const void *from, size_t bytes);

/* windows.c: osc/rdma's windows. */

/* Has the hooks hear when a window is freed and, if `watch_calls`, of every call on one. */
void glue_wrap_windows(bool watch_calls);

/* Gives osc/rdma back the staging buffer at `address`, if there is one, which no window uses. */
void glue_return_staging_buffer(const void *address);
