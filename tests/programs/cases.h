/* What every test case needs: a way to be named, checks, and patterns that expose a wrong byte.
 *
 * The files here link into one program, so that one mpirun covers many cases. main.c describes
 * its command line. */
#ifndef CASES_H
#define CASES_H

#define _GNU_SOURCE
#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof(array)[0])
#define WORLD MPI_COMM_WORLD

struct job {
    int rank, size;
    int next, previous; /* This rank's neighbours in a ring. */
    int count;          /* How many messages, updates or rounds a case makes. */
    size_t largest;     /* The bytes in its largest message. */
    char *program;      /* The path of this executable. */
};
extern struct job job;

enum case_kind {
    ORDINARY,      /* Followed by a report and a barrier. */
    BEFORE_INIT,   /* Runs without MPI_Init. */
    ENDS_THE_JOB,  /* Followed by MPI_Finalize and nothing else. */
};
void register_case(const char *name, enum case_kind kind, void (*run)(void));

#define CASE_OF_KIND(name, kind)                                                                   \
    static void case_##name(void);                                                                 \
    __attribute__((constructor)) static void register_##name(void) {                               \
        register_case(#name, kind, case_##name);                                                   \
    }                                                                                              \
    static void case_##name(void)
#define CASE(name) CASE_OF_KIND(name, ORDINARY)

/* Names the rank and the case on stderr, and ends the job. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : fail("%s:%d: %s is false", __FILE__, __LINE__, #condition))
#define CHECK_EQUAL(actual, expected) check_equal(actual, expected, #actual, __FILE__, __LINE__)
void check_equal(int64_t actual, int64_t expected, const char *text, const char *file, int line);

/* A pattern depends on its seed and on the offset, so stale and misplaced bytes both show. */
uint64_t seed_of(int rank, size_t serial);
void fill(void *buffer, size_t bytes, uint64_t seed);
void verify(const void *buffer, size_t bytes, uint64_t seed);

/* Memory from malloc, with every byte BLANK or with a pattern. */
enum { BLANK = 0xa5 };
void *blank_buffer(size_t bytes);
void *filled_buffer(size_t bytes, uint64_t seed);
void verify_blank(const void *buffer, size_t bytes);

/* Checks the length of a received message as well as its pattern. */
void verify_message(const void *buffer, size_t bytes, uint64_t seed, const MPI_Status *status);
void send_pattern(size_t bytes, size_t serial, int destination, int tag);
void receive_pattern(size_t bytes, size_t serial, int source, int tag);

/* Sends the pattern of `serial` to the next rank, and checks that of the previous rank. */
void pass_along(void *outgoing, void *incoming, size_t bytes, size_t serial);

/* Signals between ranks of one host that make no MPI call, and so no progress. */
void signal_outside_mpi(const char *event);
void await_outside_mpi(const char *event, int signaller);

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
/* Returns a communicator of every rank, and sets job.rank. */
MPI_Comm open_session(MPI_Session *session);
#endif

#endif
