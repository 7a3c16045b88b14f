/* osc/rdma drops the status of a failed transfer, keeps the staging buffer of a freed window, and
 * can leave a rank's own displacement unit unset. None of that can be mended through the BTL
 * interface, so the functions of its windows are wrapped. */

#include "symbols.h"

#include <string.h>

#include "opal/class/opal_free_list.h"
#include "opal/class/opal_hash_table.h"
#include "opal/mca/base/base.h"

typedef struct ompi_win_t window_t;
typedef struct ompi_datatype_t datatype_t;
typedef struct ompi_op_t op_t;
typedef struct ompi_group_t group_t;
typedef struct ompi_request_t request_t;

#include "ompi/mca/osc/osc.h"

/* How ompi_osc_rdma_component_t begins. */
struct component {
    ompi_osc_base_component_t super;
    opal_mutex_t lock;
    opal_hash_table_t modules;
    opal_free_list_t frags;
};

/* How ompi_win_t ends. */
struct window_end {
    ompi_osc_base_module_t *w_osc_module;
    int32_t w_acc_order;
};

static struct component *component;
static ompi_osc_base_component_select_fn_t inner_select;
/* Every window starts with a copy of the same table. */
static ompi_osc_base_module_t inner;
static bool watches_calls;

#if OPAL_MAJOR_VERSION >= 6
typedef size_t count_t;
typedef ptrdiff_t unit_t;
#else
typedef int count_t;
typedef int unit_t;
#endif

/* How ompi_osc_rdma_module_t begins, from 4.1.1 on. */
struct module {
    ompi_osc_base_module_t super;
    window_t *win;
    opal_mutex_t lock;
    int locking_mode;
    bool same_disp_unit, same_size, other_flags[4];
    int flavor;
    size_t size;
    unit_t disp_unit;
    unsigned long network_amo_max_count;
    opal_object_t *leader, *my_peer;
};

/* How ompi_osc_rdma_peer_extended_t ends. */
struct peer_end {
    uint64_t size;
    unit_t disp_unit;
};

#define NO_RANK (-1)
/* Stands for the caller, whose rank is not at hand. */
#define OWN_RANK INT32_MAX
#define BUFFER(name) void *name, count_t name##_count, datatype_t *name##_type
#define BUFFER_OF(name) name, name##_count, name##_type
#define AT int rank, ptrdiff_t offset
#define TARGET AT, count_t count, datatype_t *type
#define TARGET_OF rank, offset, count, type

/* Name, the rank that the call is about, parameters and arguments. */
#define CALLS(X)                                                                                   \
    X(put, rank, (const BUFFER(from), TARGET, window_t *win), (BUFFER_OF(from), TARGET_OF, win))   \
    X(get, rank, (BUFFER(to), TARGET, window_t *win), (BUFFER_OF(to), TARGET_OF, win))             \
    X(accumulate, rank, (const BUFFER(from), TARGET, op_t *op, window_t *win),                     \
      (BUFFER_OF(from), TARGET_OF, op, win))                                                       \
    X(get_accumulate, rank, (const BUFFER(from), BUFFER(to), TARGET, op_t *op, window_t *win),     \
      (BUFFER_OF(from), BUFFER_OF(to), TARGET_OF, op, win))                                        \
    X(rput, rank, (const BUFFER(from), TARGET, window_t *win, request_t **request),                \
      (BUFFER_OF(from), TARGET_OF, win, request))                                                  \
    X(rget, rank, (BUFFER(to), TARGET, window_t *win, request_t **request),                        \
      (BUFFER_OF(to), TARGET_OF, win, request))                                                    \
    X(raccumulate, rank,                                                                           \
      (const BUFFER(from), TARGET, op_t *op, window_t *win, request_t **request),                  \
      (BUFFER_OF(from), TARGET_OF, op, win, request))                                              \
    X(rget_accumulate, rank,                                                                       \
      (const BUFFER(from), BUFFER(to), TARGET, op_t *op, window_t *win, request_t **request),      \
      (BUFFER_OF(from), BUFFER_OF(to), TARGET_OF, op, win, request))                               \
    X(compare_and_swap, rank,                                                                      \
      (const void *from, const void *compare, void *to, datatype_t *type, AT, window_t *win),      \
      (from, compare, to, type, rank, offset, win))                                                \
    X(fetch_and_op, rank,                                                                          \
      (const void *from, void *to, datatype_t *type, AT, op_t *op, window_t *win),                 \
      (from, to, type, rank, offset, op, win))                                                     \
    X(lock, rank, (int type, int rank, int hints, window_t *win), (type, rank, hints, win))        \
    X(unlock, rank, (int rank, window_t *win), (rank, win))                                        \
    X(flush, rank, (int rank, window_t *win), (rank, win))                                         \
    X(flush_local, rank, (int rank, window_t *win), (rank, win))                                   \
    X(win_attach, OWN_RANK, (window_t *win, void *base, size_t size), (win, base, size))           \
    X(win_detach, OWN_RANK, (window_t *win, const void *base), (win, base))                        \
    X(lock_all, NO_RANK, (int hints, window_t *win), (hints, win))                                 \
    X(unlock_all, NO_RANK, (window_t *win), (win))                                                 \
    X(flush_all, NO_RANK, (window_t *win), (win))                                                  \
    X(flush_local_all, NO_RANK, (window_t *win), (win))                                            \
    X(fence, NO_RANK, (int hints, window_t *win), (hints, win))                                    \
    X(post, NO_RANK, (group_t *group, int hints, window_t *win), (group, hints, win))              \
    X(start, NO_RANK, (group_t *group, int hints, window_t *win), (group, hints, win))             \
    X(complete, NO_RANK, (window_t *win), (win))

#define DEFINE(name, about, parameters, arguments)                                                 \
    static int watched_##name parameters                                                           \
    {                                                                                              \
        GlueTarget outer = glue_hooks.enter_window((GlueTarget){(uintptr_t) win, about});          \
        return glue_hooks.leave_window(outer, inner.osc_##name arguments);                         \
    }
CALLS(DEFINE)

static int free_window(window_t *win)
{
    glue_hooks.before_free();
    int status = inner.osc_free(win);
    glue_hooks.after_free((uintptr_t) win);
    return status;
}

#if OPAL_MAJOR_VERSION >= 6
/* osc/rdma would index its peers with MPI_PROC_NULL. MPI lets these windows share nothing. */
static int shared_query(window_t *win, int rank, size_t *size, unit_t *unit, void *base)
{
    return rank < 0 ? OPAL_ERR_NOT_SUPPORTED
                    : inner.osc_win_shared_query(win, rank, size, unit, base);
}
#endif

/* A rank that is alone on its node would read these uninitialized, if windows differ in either. */
static void describe_own_window(struct module *module, window_t *win, size_t size, unit_t unit)
{
    if (!HAS_OUR_SIZE(opal_mutex_t) || win != module->win || size != module->size
        || unit != module->disp_unit || (module->same_disp_unit && module->same_size)
        || NULL == module->my_peer) {
        return;
    }
    /* In 4.1.0 that pointer is to something else, which does not begin with a library's address. */
    const opal_class_t *class = module->my_peer->obj_class;
    if (dladdr(class, &(Dl_info){0})
        && 0 == strcmp(class->cls_name, "ompi_osc_rdma_peer_extended_t")) {
        struct peer_end *end = (struct peer_end *) ((char *) module->my_peer + class->cls_sizeof);
        end[-1] = (struct peer_end){size, unit};
    }
}

static int select_window(window_t *win, void **base, size_t size, unit_t unit,
                         struct ompi_communicator_t *comm, struct opal_info_t *info, int flavor,
                         int *model)
{
    const size_t win_size = glue_class_size("ompi_win_t_class");
    struct window_end *end = (struct window_end *) ((char *) win + win_size) - 1;
    const bool was_unset = win_size > sizeof *end && NULL == end->w_osc_module;
    int status = inner_select(win, base, size, unit, comm, info, flavor, model);
    if (OPAL_SUCCESS != status || !was_unset || NULL == end->w_osc_module) {
        return status;
    }
    ompi_osc_base_module_t *module = end->w_osc_module;
    if (inner.osc_free != module->osc_free) {
        inner = *module;
    }
    describe_own_window((struct module *) module, win, size, unit);
    module->osc_free = free_window;
#if OPAL_MAJOR_VERSION >= 6
    module->osc_win_shared_query = shared_query;
#endif
    if (watches_calls) {
#define INSTALL(name, ...) module->osc_##name = watched_##name;
        CALLS(INSTALL)
    }
    return status;
}

void glue_wrap_windows(bool watch_calls)
{
    mca_base_framework_t *osc = glue_symbol("ompi_osc_base_framework");
    mca_base_component_list_item_t *item;
    component = NULL;
    watches_calls = watch_calls;
    if (NULL == osc || !mca_base_framework_is_open(osc)) {
        return;
    }
    OPAL_LIST_FOREACH (item, &osc->framework_components, mca_base_component_list_item_t) {
        if (0 == strcmp(item->cli_component->mca_component_name, "rdma")) {
            component = (struct component *) item->cli_component;
        }
    }
    if (NULL != component && select_window != component->super.osc_select) {
        inner_select = component->super.osc_select;
        component->super.osc_select = select_window;
    }
}

static bool has_our_layout(const opal_free_list_t *list)
{
    return HAS_OUR_SIZE(opal_free_list_t) && HAS_OUR_SIZE(opal_lifo_t)
           && HAS_OUR_SIZE(opal_free_list_item_t)
           && list->super.super.obj_class == glue_symbol("opal_free_list_t_class")
           && 0 == strcmp(list->fl_frag_class->cls_name, "ompi_osc_rdma_frag_t");
}

void glue_return_staging_buffer(const void *address)
{
    if (NULL == component || !has_our_layout(&component->frags)) {
        return;
    }
    opal_free_list_t *list = &component->frags;
    const size_t alignment = list->fl_frag_alignment;
    const size_t stride = (list->fl_frag_size + alignment - 1) / alignment * alignment;
    opal_free_list_item_t *chunk;
    pthread_mutex_t *lock = (pthread_mutex_t *) (&list->fl_lock.super + 1);
    pthread_mutex_lock(lock);
    /* Each allocation is a head like an item's, followed by its items. */
    OPAL_LIST_FOREACH (chunk, &list->fl_allocations, opal_free_list_item_t) {
        const uintptr_t first = ((uintptr_t) (chunk + 1) + alignment - 1) / alignment * alignment;
        for (size_t index = 0; index < list->fl_num_per_alloc; index++) {
            opal_free_list_item_t *item = (opal_free_list_item_t *) (first + index * stride);
            /* An item on the list has a successor. */
            if (item->ptr == address && NULL == item->super.opal_list_next) {
                opal_lifo_push_atomic(&list->super, &item->super);
            }
        }
    }
    pthread_mutex_unlock(lock);
}
