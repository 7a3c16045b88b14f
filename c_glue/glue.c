#include "symbols.h"

#include <link.h>
#include <string.h>

#include "opal/class/opal_bitmap.h"
#include "opal/mca/base/base.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/mca/btl/base/base.h"
#include "opal/runtime/opal.h"
#include "opal/runtime/opal_progress.h"
#include "opal/util/argv.h"
#include "opal/util/proc.h"
#if OPAL_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
/* The job's PMIx may be older than these headers, and lack the function behind this macro. The one
 * value that the glue releases has been emptied. */
#undef PMIX_VALUE_RELEASE
#define PMIX_VALUE_RELEASE(value) free(value)
#else
#include "opal/mca/pmix/pmix.h"
#endif

#if OPAL_MAJOR_VERSION < 5
#define opal_pmix VARIABLE(opal_pmix)
#define opal_value_t_class VARIABLE(opal_value_t_class)
#endif
#if OPAL_ENABLE_DEBUG
#define opal_pmix_verbose_output VARIABLE(opal_pmix_verbose_output)
#define opal_process_name_print VARIABLE(opal_process_name_print)
#endif
#define opal_process_info VARIABLE(opal_process_info)

bool *glue_uses_threads;
static const bool *yield_when_idle;
GlueHooks glue_hooks;
static void *libmpi = RTLD_DEFAULT;
mca_btl_active_message_callback_t *glue_triggers;

static int match_library(struct dl_phdr_info *library, size_t size, void *name)
{
    (void) size;
    if (NULL == strstr(library->dlpi_name, *(const char **) name)) {
        return 0;
    }
    *(const char **) name = library->dlpi_name;
    return 1;
}

static void *open_loaded(const char *name, int flags)
{
    return dl_iterate_phdr(match_library, &name) ? dlopen(name, RTLD_LAZY | RTLD_NOLOAD | flags)
                                                 : RTLD_DEFAULT;
}

const char *glue_attach(const GlueHooks *offered)
{
    glue_hooks = *offered;
    open_loaded("open-pal.so", RTLD_GLOBAL);
    libmpi = open_loaded(OPAL_MAJOR_VERSION >= 6 ? "/libopen_mpi.so" : "/libmpi.so", RTLD_LOCAL);
    glue_uses_threads = dlsym(RTLD_DEFAULT, "opal_uses_threads");
    yield_when_idle = dlsym(RTLD_DEFAULT, "opal_progress_yield_when_idle");
    glue_triggers = dlsym(RTLD_DEFAULT, "mca_btl_base_active_message_trigger");
    return dlsym(RTLD_DEFAULT, "opal_version_string");
}

void *glue_symbol(const char *name)
{
    return dlsym(libmpi, name);
}

size_t glue_class_size(const char *class_name)
{
    const opal_class_t *class = glue_symbol(class_name);
    return NULL == class ? 0 : class->cls_sizeof;
}

void glue_register_parameter(const mca_base_component_t *component, const char *name,
                             const char *help, int level, char **storage)
{
    mca_base_component_var_register(component, name, help, MCA_BASE_VAR_TYPE_STRING, NULL, 0,
                                    0 == level ? MCA_BASE_VAR_FLAG_INTERNAL : 0,
                                    0 == level ? OPAL_INFO_LVL_9 : OPAL_INFO_LVL_1 + level - 1,
                                    MCA_BASE_VAR_SCOPE_READONLY, storage);
}

static char *dump(int index)
{
    char **lines = NULL;
    if (OPAL_SUCCESS != mca_base_var_dump(index, &lines, MCA_BASE_VAR_DUMP_PARSABLE)) {
        return NULL;
    }
    char *text = opal_argv_join(lines, '\n');
    opal_argv_free(lines);
    return text;
}

char *glue_dump_variable(const char *full_name)
{
    int index;
    return OPAL_SUCCESS == mca_base_var_find_by_name(full_name, &index) ? dump(index) : NULL;
}

char *glue_dump_new_variable(const char *project, const char *framework, const char *name)
{
    char *value = NULL;
    const int index = mca_base_var_register(project, framework, NULL, name, "Read by btl/verbs",
                                            MCA_BASE_VAR_TYPE_STRING, NULL, 0,
                                            MCA_BASE_VAR_FLAG_SETTABLE, OPAL_INFO_LVL_9,
                                            MCA_BASE_VAR_SCOPE_ALL_EQ, &value);
    if (index < 0) {
        return NULL;
    }
    char *text = dump(index);
    mca_base_var_deregister(index);
    return text;
}

static int read_counter(const mca_base_pvar_t *variable, void *value, void *object)
{
    (void) object;
    *(unsigned long long *) value = glue_hooks.read_counter((size_t) variable->ctx);
    return OPAL_SUCCESS;
}

void glue_register_counter(const mca_base_component_t *component, const char *name,
                           const char *help, bool is_level, size_t index)
{
    mca_base_component_pvar_register(
        component, name, help, OPAL_INFO_LVL_4,
        is_level ? MCA_BASE_PVAR_CLASS_LEVEL : MCA_BASE_PVAR_CLASS_COUNTER,
        MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MCA_BASE_VAR_BIND_NO_OBJECT,
        MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS, read_counter, NULL, NULL,
        (void *) index);
}

int glue_verbosity(void)
{
    return VARIABLE(opal_btl_base_framework).framework_verbose;
}

static uint32_t job_size(void)
{
#if OPAL_MAJOR_VERSION >= 5
    return opal_process_info.num_procs;
#else
    opal_process_name_t job = {.jobid = OPAL_PROC_MY_NAME.jobid, .vpid = OPAL_VPID_WILDCARD};
    uint32_t size = 1, *into = &size;
    int status;
    OPAL_MODEX_RECV_VALUE(status, OPAL_PMIX_JOB_SIZE, &job, &into, OPAL_UINT32);
    return OPAL_SUCCESS == status ? size : 1;
#endif
}

GlueProcess glue_own_process(void)
{
    return (GlueProcess){.name = glue_proc_name(opal_proc_local_get()),
                         .host = opal_process_info.nodename,
                         .job_size = job_size(),
                         .ranks_on_host = opal_process_info.num_local_peers + 1,
                         .is_first_on_host = 0 == opal_process_info.my_local_rank};
}

static int integer_or(const char *name, int absent)
{
    const volatile int *value = glue_symbol(name);
    return NULL == value ? absent : *value;
}

static bool is_set(const char *name)
{
    const bool *value = glue_symbol(name);
    return NULL != value && *value;
}

GlueRuntime glue_runtime(void)
{
    /* The last two values of ompi_mpi_state_t, whose header needs the whole runtime's. */
    enum { PAST_COMM_SELF_DESTRUCT = 4, FINALIZE_COMPLETED };
    const int state = integer_or("ompi_mpi_state", 0);
    return (GlueRuntime){
        .is_fault_tolerant = is_set("ompi_ftmpi_enabled"),
        .is_single_threaded = !opal_uses_threads && 0 == integer_or("ompi_mpi_thread_provided", -1),
        .is_finalizing = PAST_COMM_SELF_DESTRUCT == state,
        .is_finalized = 0 == integer_or("ompi_instance_count", FINALIZE_COMPLETED != state),
        .has_async_modex = is_set("opal_pmix_base_async_modex")};
}

const char *glue_job_directory(void)
{
    return opal_process_info.job_session_dir;
}

bool glue_yields_when_idle(void)
{
    return NULL != yield_when_idle && *yield_when_idle;
}

void glue_poll_often(int (*progress)(void))
{
    opal_progress_register(progress);
}

static mca_btl_base_component_t *find_btl(const char *name)
{
    mca_base_framework_t *btl = &VARIABLE(opal_btl_base_framework);
    mca_base_component_list_item_t *item;
    OPAL_LIST_FOREACH (item, &btl->framework_components, mca_base_component_list_item_t) {
        if (0 == strcmp(item->cli_component->mca_component_name, name)) {
            return (mca_btl_base_component_t *) item->cli_component;
        }
    }
    return NULL;
}

bool glue_has_btl(const char *name)
{
    return NULL != find_btl(name);
}

void glue_skip_btl(const char *name)
{
    /* mca_btl_base_select passes over such a component. */
    if (glue_has_btl(name)) {
        find_btl(name)->btl_init = NULL;
    }
}

int glue_publish(char *key, const uint8_t *bytes, size_t count)
{
    int status;
#if OPAL_MAJOR_VERSION >= 5
    OPAL_MODEX_SEND_STRING(status, PMIX_GLOBAL, key, bytes, count);
#else
    OPAL_MODEX_SEND_STRING(status, OPAL_PMIX_GLOBAL, key, bytes, count);
#endif
    return status;
}

uint8_t *glue_fetch(GlueName name, const char *key, size_t *count)
{
    opal_process_name_t process = {.jobid = name.job, .vpid = name.rank};
    uint8_t *bytes = NULL;
    int status;
    OPAL_MODEX_RECV_STRING(status, key, &process, &bytes, count);
    return OPAL_SUCCESS == status ? bytes : NULL;
}

GlueName glue_proc_name(const opal_proc_t *proc)
{
    return (GlueName){.job = proc->proc_name.jobid, .rank = proc->proc_name.vpid};
}

bool glue_proc_is_like_us(const opal_proc_t *proc)
{
    return proc->proc_arch == opal_proc_local_get()->proc_arch;
}

int glue_proc_references(const opal_proc_t *proc)
{
    return ((const opal_object_t *) proc)->obj_reference_count;
}

bool glue_proc_is_active(const opal_proc_t *proc)
{
    /* How ompi_proc_t begins. */
    const struct {
        opal_proc_t super;
        volatile bool proc_active;
    } *whole = (const void *) proc;
    return whole->proc_active;
}

opal_proc_t *glue_proc_named(GlueName name)
{
    return VARIABLE(opal_proc_for_name)((opal_process_name_t){.jobid = name.job, .vpid = name.rank});
}

char *glue_proc_host(const opal_proc_t *proc)
{
#if OPAL_MAJOR_VERSION >= 5
    return VARIABLE(opal_get_proc_hostname)(proc);
#else
    const char *host = opal_get_proc_hostname(proc);
    return NULL == host ? NULL : strdup(host);
#endif
}

void glue_mark_reachable(opal_bitmap_t *reachable, int index)
{
    opal_bitmap_set_bit(reachable, index);
}

size_t glue_pack(opal_convertor_t *convertor, uint8_t *into, size_t count)
{
    struct iovec piece = {.iov_base = into, .iov_len = count};
    uint32_t pieces = 1;
    return opal_convertor_pack(convertor, &piece, &pieces, &count) < 0 ? 0 : count;
}
