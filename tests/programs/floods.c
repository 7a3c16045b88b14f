/* Many small messages: streams, bursts, and floods that outrun the receiver. All share one tag and
 * carry their serial number, so a message that is lost, repeated or overtaken shows. */
#include "cases.h"

enum { BURST = 64, WORD_BYTES = 8 };

typedef size_t size_rule(size_t serial);

static size_t one_word(size_t serial) {
    (void)serial;
    return WORD_BYTES;
}

static size_t small(size_t serial) { return serial * 37 % 200; }

/* Mostly small, so that coalescing and rings are in use when a larger message cuts in. */
static size_t mixed(size_t serial) {
    if (serial % 61 == 60) return 20000 + serial % 2 * 20000 + serial % 30000;
    return serial % 7 == 6 ? serial * 997 % 9000 : small(serial);
}

struct flood {
    int count;
    void **buffers;
    MPI_Request *requests;
};

/* The buffers are filled first, so that the sends follow each other with nothing between. */
static struct flood start_flood(int destination, size_t first, int count, size_rule *bytes_of) {
    struct flood flood = {count, calloc(count, sizeof(void *)), calloc(count, sizeof(MPI_Request))};
    for (int i = 0; i < count; i++)
        flood.buffers[i] = filled_buffer(bytes_of(first + i), seed_of(job.rank, first + i));
    for (int i = 0; i < count; i++)
        MPI_Isend(flood.buffers[i], bytes_of(first + i), MPI_BYTE, destination, 0, WORLD,
                  &flood.requests[i]);
    return flood;
}

static void finish_flood(struct flood flood) {
    MPI_Waitall(flood.count, flood.requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < flood.count; i++) free(flood.buffers[i]);
    free(flood.buffers);
    free(flood.requests);
}

static void receive_flood(int source, size_t first, int count, size_rule *bytes_of) {
    for (size_t serial = first; serial < first + count; serial++)
        receive_pattern(bytes_of(serial), serial, source, 0);
}

CASE(ping_pong) {
    for (int i = 0; i < job.count && job.rank < 2; i++) {
        if (job.rank == 0) send_pattern(WORD_BYTES, i, 1, 0);
        receive_pattern(WORD_BYTES, i, 1 - job.rank, 0);
        if (job.rank == 1) send_pattern(WORD_BYTES, i, 0, 0);
    }
}

/* No reply ever carries credits back. */
CASE(stream) {
    for (int i = 0; i < job.count && job.rank == 0; i++) send_pattern(WORD_BYTES, i, 1, 0);
    if (job.rank == 1) receive_flood(0, 0, job.count, one_word);
}

CASE(bursts) {
    for (int first = 0; first < job.count; first += BURST) {
        if (job.rank == 0) {
            finish_flood(start_flood(1, first, BURST, one_word));
            receive_pattern(0, 0, 1, 0);
        } else if (job.rank == 1) {
            receive_flood(0, first, BURST, one_word);
            send_pattern(0, 0, 0, 0);
        }
    }
}

CASE(all_flood_all) {
    struct flood floods[job.size];
    for (int step = 1; step < job.size; step++)
        floods[step] = start_flood((job.rank + step) % job.size, 0, job.count, mixed);
    for (int step = 1; step < job.size; step++)
        receive_flood((job.rank + step) % job.size, 0, job.count, mixed);
    for (int step = 1; step < job.size; step++) finish_flood(floods[step]);
}

CASE(flood_a_sleeper) {
    if (job.rank == 0) {
        for (int rank = 1; rank < job.size; rank++) await_outside_mpi("flooded", rank);
        for (int rank = 1; rank < job.size; rank++) receive_flood(rank, 0, job.count, small);
    } else {
        struct flood flood = start_flood(0, 0, job.count, small);
        signal_outside_mpi("flooded");
        finish_flood(flood);
    }
}

/* The sends have gaps in memory, and so are packed: at once at first, and later again after a refusal. */
CASE(flood_a_sleeper_with_gaps) {
    enum { MAX_WORDS = 300 };
    if (job.rank == 0) await_outside_mpi("flooded with gaps", 1);
    if (job.rank > 1) return;
    uint64_t(*words)[2 * MAX_WORDS] = filled_buffer(job.count * sizeof *words, 1), got[MAX_WORDS];
    MPI_Request *requests = calloc(job.count, sizeof *requests);
    for (int i = 0; i < job.count; i++) {
        int count = 2 + i * 11 % (MAX_WORDS - 1);
        if (job.rank == 1) {
            MPI_Datatype evens;
            /* Open MPI rewinds these two layouts in different ways. */
            if (i % 2) MPI_Type_vector(count, 1, 2, MPI_UINT64_T, &evens);
            else MPI_Type_create_resized(MPI_UINT64_T, 0, 2 * sizeof(uint64_t), &evens);
            MPI_Type_commit(&evens);
            MPI_Isend(words[i], i % 2 ? 1 : count, evens, 0, 0, WORLD, &requests[i]);
            MPI_Type_free(&evens);
        } else {
            MPI_Recv(got, count, MPI_UINT64_T, 1, 0, WORLD, MPI_STATUS_IGNORE);
            for (int word = 0; word < count; word++) CHECK_EQUAL(got[word], words[i][2 * word]);
        }
    }
    if (job.rank == 1) {
        /* ob1 has one handle for all the short sends that the BTL has taken at once. */
        CHECK(requests[0] == requests[1]);
        signal_outside_mpi("flooded with gaps");
        MPI_Waitall(job.count, requests, MPI_STATUSES_IGNORE);
    }
    free(requests);
    free(words);
}

/* Rank 1 sleeps on a backlog from rank 0, which must still be able to talk to rank 2. */
CASE(sleeper_blocks_nobody) {
    CHECK(job.size >= 3);
    if (job.rank == 0) {
        struct flood flood = start_flood(1, 0, job.count, mixed);
        finish_flood(start_flood(2, 0, BURST, mixed));
        receive_flood(2, 0, BURST, mixed);
        signal_outside_mpi("talked");
        finish_flood(flood);
    } else if (job.rank == 1) {
        await_outside_mpi("talked", 0);
        receive_flood(0, 0, job.count, mixed);
    } else if (job.rank == 2) {
        receive_flood(0, 0, BURST, mixed);
        finish_flood(start_flood(0, 0, BURST, mixed));
    }
}

static void receive_burst_and_wake_sender(void) {
    receive_flood(0, 0, job.count, small);
    signal_outside_mpi("arrived");
}

CASE(send_burst_then_sleep) {
    if (job.rank == 0) {
        for (int i = 0; i < job.count; i++) send_pattern(small(i), i, 1, 0);
        await_outside_mpi("arrived", 1);
    }
    if (job.rank == 1) receive_burst_and_wake_sender();
}

CASE(isend_burst_then_sleep) {
    if (job.rank == 0) {
        struct flood flood = start_flood(1, 0, job.count, small);
        await_outside_mpi("arrived", 1);
        finish_flood(flood);
    }
    if (job.rank == 1) receive_burst_and_wake_sender();
}

/* As the first case: the two ranks are never inside MPI at the same time. */
CASE(connect_to_a_sleeper) {
    if (job.rank == 0) {
        send_pattern(WORD_BYTES, 0, 1, 0);
        signal_outside_mpi("sent");
        await_outside_mpi("arrived", 1);
    } else if (job.rank == 1) {
        await_outside_mpi("sent", 0);
        receive_pattern(WORD_BYTES, 0, 0, 0);
        signal_outside_mpi("arrived");
    }
}
