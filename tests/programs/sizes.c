/* Messages of every size and shape, passed around a ring of ranks. */
#include "cases.h"

#include <sys/mman.h>

enum { GUARD_BYTES = 64 };

/* Both buffers are misaligned, and the bytes on each side of the message must survive. */
static void pass_guarded(size_t bytes) {
    size_t lead = GUARD_BYTES + bytes % 7;
    char *outgoing = blank_buffer(bytes + 3), *incoming = blank_buffer(lead + bytes + GUARD_BYTES);
    pass_along(outgoing + bytes % 3, incoming + lead, bytes, bytes);
    verify_blank(incoming, lead);
    verify_blank(incoming + lead + bytes, GUARD_BYTES);
    free(outgoing);
    free(incoming);
}

CASE(sizes) {
    size_t bytes = 1;
    for (; bytes < job.largest && bytes < 256 * KIB; bytes *= 2)
        for (size_t near = bytes - 1; near <= bytes + 1; near++) pass_guarded(near);
    for (; bytes < job.largest; bytes *= 4) pass_guarded(bytes + 1);
    pass_guarded(job.largest);
}

/* Headers shift each limit of the transport away from its power of two. */
CASE(sizes_near_limits) {
    for (size_t bytes = 0; bytes <= 320; bytes++) pass_guarded(bytes);
    for (size_t limit = KIB; limit <= 64 * KIB && limit <= job.largest; limit *= limit < 16 * KIB ? 4 : 2)
        for (size_t bytes = limit - 64; bytes <= limit + 128; bytes++) pass_guarded(bytes);
}

CASE(one_large_message) {
    if (job.rank == 0) send_pattern(job.largest, 0, 1, 0);
    if (job.rank == 1) receive_pattern(job.largest, 0, 0, 0);
}

/* MPI counts are ints, so the message is made of 1 MiB elements. */
CASE(one_huge_message) {
    if (job.rank > 1) return;
    MPI_Datatype mebibyte;
    MPI_Type_contiguous(MIB, MPI_BYTE, &mebibyte);
    MPI_Type_commit(&mebibyte);
    char *buffer = blank_buffer(job.largest + GUARD_BYTES);
    if (job.rank == 0) {
        fill(buffer, job.largest, seed_of(0, 0));
        MPI_Send(buffer, job.largest / MIB, mebibyte, 1, 0, WORLD);
    } else {
        MPI_Status status;
        MPI_Recv(buffer, job.largest / MIB, mebibyte, 0, 0, WORLD, &status);
        verify_message(buffer, job.largest, seed_of(0, 0), &status);
        verify_blank(buffer + job.largest, GUARD_BYTES);
    }
    free(buffer);
    MPI_Type_free(&mebibyte);
}

CASE(reused_buffers) {
    void *outgoing = blank_buffer(job.largest), *incoming = blank_buffer(job.largest);
    for (int round = 0; round < job.count; round++)
        pass_along(outgoing, incoming, job.largest, round);
    free(outgoing);
    free(incoming);
}

enum { BLOCK_BYTES = 52 };

static MPI_Datatype blocks_every(size_t stride, size_t blocks) {
    MPI_Datatype type;
    MPI_Type_vector(blocks, BLOCK_BYTES, stride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void pass_blocks(size_t blocks, size_t send_stride, size_t receive_stride) {
    char *outgoing = blank_buffer(blocks * send_stride);
    char *incoming = blank_buffer(blocks * receive_stride);
    for (size_t i = 0; i < blocks; i++)
        fill(outgoing + i * send_stride, BLOCK_BYTES, seed_of(job.rank, i));
    MPI_Datatype sent = blocks_every(send_stride, blocks);
    MPI_Datatype received = blocks_every(receive_stride, blocks);
    MPI_Sendrecv(outgoing, 1, sent, job.next, 0, incoming, 1, received, job.previous, 0, WORLD,
                 MPI_STATUS_IGNORE);
    for (size_t i = 0; i < blocks; i++) {
        verify(incoming + i * receive_stride, BLOCK_BYTES, seed_of(job.previous, i));
        verify_blank(incoming + i * receive_stride + BLOCK_BYTES, receive_stride - BLOCK_BYTES);
    }
    MPI_Type_free(&sent);
    MPI_Type_free(&received);
    free(outgoing);
    free(incoming);
}

CASE(non_contiguous) {
    for (size_t blocks = 2; blocks * BLOCK_BYTES <= job.largest; blocks *= 6) {
        pass_blocks(blocks, 60, BLOCK_BYTES);
        pass_blocks(blocks, BLOCK_BYTES, 71);
        pass_blocks(blocks, 60, 71);
    }
}

/* Such pages cannot be registered for writing. */
CASE(read_only_source) {
    size_t bytes = job.largest;
    void *outgoing = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(outgoing != MAP_FAILED);
    fill(outgoing, bytes, seed_of(job.rank, 0));
    CHECK(mprotect(outgoing, bytes, PROT_READ) == 0);
    MPI_Request request;
    MPI_Isend(outgoing, bytes, MPI_BYTE, job.next, 0, WORLD, &request);
    receive_pattern(bytes, 0, job.previous, 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    munmap(outgoing, bytes);
}
