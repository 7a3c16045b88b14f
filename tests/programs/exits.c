/* Jobs that end with work still on its way. */
#include "cases.h"

/* The requests are freed, so only MPI_Finalize can push out what the transport has accepted. */
CASE_OF_KIND(send_then_finalize, ENDS_THE_JOB) {
    if (job.rank == 0) {
        usleep(200000);
        for (int rank = 1; rank < job.size; rank++)
            for (int i = 0; i < job.count; i++) receive_pattern(sizeof(uint64_t), i, rank, 0);
        return;
    }
    static uint64_t *words; /* In use until the process ends. */
    words = calloc(job.count, sizeof *words);
    for (int i = 0; i < job.count; i++) {
        MPI_Request request;
        fill(&words[i], sizeof *words, seed_of(job.rank, i));
        MPI_Isend(&words[i], sizeof *words, MPI_BYTE, 0, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
}

/* Each rank leaves as soon as it has passed the message on, while the later ones still work. */
CASE_OF_KIND(staggered_exits, ENDS_THE_JOB) {
    if (job.rank > 0) receive_pattern(job.largest, 0, job.previous, 0);
    usleep(100000);
    if (job.next > 0) send_pattern(job.largest, 0, job.next, 0);
}

/* As the only case: connections are still being made, for messages that nobody will take. */
CASE_OF_KIND(finalize_while_connecting, ENDS_THE_JOB) {
    for (int step = 1; step < job.size; step++) {
        MPI_Request request;
        MPI_Isend(NULL, 0, MPI_BYTE, (job.rank + step) % job.size, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
}
