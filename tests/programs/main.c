/* Runs the cases named on the command line, in order:
 *
 *     mpirun -n 3 cases counters largest=65536 sizes count=1000 stream alltoall
 *
 * `count=` and `largest=` scale the cases after them. `threads` asks for MPI_THREAD_MULTIPLE and
 * `counters` for the transport's MPI_T variables; both come before the first case.
 * `tools` opens MPI_T and never closes it.
 *
 * Rank 0 prints `passed CASE` for each case. With `counters` it adds a line for each rank, with the
 * values as they stood when that rank finished the case. Nothing is sent before the first case. */
#include "cases.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_CASES = 256, MAX_COUNTERS = 64, NAME_BYTES = 128 };
static const char COUNTER_PREFIX[] = "btl_verbs_";

struct job job = {.count = 100, .largest = MIB};

static struct test_case {
    const char *name;
    enum case_kind kind;
    void (*run)(void);
} cases[MAX_CASES];
static size_t case_count;
static const char *running = "start-up";

static struct {
    bool wanted;
    MPI_T_pvar_session session;
    int count;
    char names[MAX_COUNTERS][NAME_BYTES];
    MPI_T_pvar_handle handles[MAX_COUNTERS];
} counters;

static int thread_level = MPI_THREAD_SINGLE;
static bool initialised, spawned;

void register_case(const char *name, enum case_kind kind, void (*run)(void)) {
    CHECK(case_count < MAX_CASES);
    cases[case_count++] = (struct test_case){name, kind, run};
}

void fail(const char *format, ...) {
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED %s on rank %d: %s\n", running, job.rank, reason);
    _exit(EXIT_FAILURE);
}

static void open_counters(void) {
    int provided, variables;
    CHECK(MPI_T_init_thread(thread_level, &provided) == MPI_SUCCESS);
    CHECK(MPI_T_pvar_session_create(&counters.session) == MPI_SUCCESS);
    CHECK(MPI_T_pvar_get_num(&variables) == MPI_SUCCESS);
    for (int index = 0; index < variables; index++) {
        char name[NAME_BYTES];
        int name_bytes = sizeof name, elements;
        MPI_Datatype type;
        /* The variables of a component that was closed give an error. */
        int status = MPI_T_pvar_get_info(index, name, &name_bytes, NULL, NULL, &type, NULL, NULL,
                                         NULL, NULL, NULL, NULL, NULL);
        if (status != MPI_SUCCESS || strstr(name, COUNTER_PREFIX) != name) continue;
        CHECK(type == MPI_UNSIGNED_LONG_LONG && counters.count < MAX_COUNTERS);
        CHECK(MPI_T_pvar_handle_alloc(counters.session, index, NULL,
                                      &counters.handles[counters.count], &elements) == MPI_SUCCESS);
        strcpy(counters.names[counters.count++], name + strlen(COUNTER_PREFIX));
    }
    if (counters.count == 0) fail("MPI_T has no %s variable", COUNTER_PREFIX);
}

/* One rank prints for all, because mpirun may cut and mix the lines of several. */
static void print_counters(void) {
    unsigned long long own[MAX_COUNTERS], all[job.size][counters.count];
    for (int i = 0; i < counters.count; i++)
        CHECK(MPI_T_pvar_read(counters.session, counters.handles[i], &own[i]) == MPI_SUCCESS);
    MPI_Gather(own, counters.count, MPI_UNSIGNED_LONG_LONG, all, counters.count,
               MPI_UNSIGNED_LONG_LONG, 0, WORLD);
    for (int rank = 0; job.rank == 0 && rank < job.size; rank++) {
        printf("counters %s", running);
        for (int i = 0; i < counters.count; i++) printf(" %s=%llu", counters.names[i], all[rank][i]);
        printf("\n");
    }
}

static void initialise(void) {
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    CHECK(provided >= thread_level);
    MPI_Comm_rank(WORLD, &job.rank);
    MPI_Comm_size(WORLD, &job.size);
    job.next = (job.rank + 1) % job.size;
    job.previous = (job.rank + job.size - 1) % job.size;
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    spawned = parent != MPI_COMM_NULL;
    if (counters.wanted) open_counters();
    initialised = true;
}

static void finalise(void) {
    if (counters.wanted) {
        MPI_T_pvar_session_free(&counters.session);
        MPI_T_finalize();
    }
    MPI_Finalize();
    initialised = false;
}

static void run_case(const char *name) {
    const struct test_case *found = cases;
    while (found < cases + case_count && strcmp(found->name, name) != 0) found++;
    if (found == cases + case_count) fail("no case or setting is called %s", name);

    running = name;
    if (found->kind != BEFORE_INIT && !initialised) initialise();
    found->run();
    if (found->kind == ENDS_THE_JOB) finalise();
    if (found->kind == ORDINARY) {
        if (counters.wanted) print_counters();
        MPI_Barrier(WORLD);
    }
    if (job.rank == 0 && !spawned) printf("passed %s\n", name);
    fflush(stdout);
}

int main(int argc, char **argv) {
    job.program = argv[0];
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "threads") == 0)
            thread_level = MPI_THREAD_MULTIPLE;
        else if (strcmp(argv[i], "counters") == 0)
            counters.wanted = true;
        else if (strcmp(argv[i], "tools") == 0)
            MPI_T_init_thread(thread_level, &(int){0});
        else if (sscanf(argv[i], "count=%d", &job.count) != 1 &&
                 sscanf(argv[i], "largest=%zu", &job.largest) != 1)
            run_case(argv[i]);
    }
    if (initialised) finalise();
    return EXIT_SUCCESS;
}
