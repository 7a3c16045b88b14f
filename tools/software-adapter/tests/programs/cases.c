/*
 * Two processes that use plain verbs, one case a run: `cases NAME AMOUNT`.
 * Each case prints what it counted or timed, and any surprise ends it with status 1.
 */
#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds)                                                       \
    do {                                                                   \
        if (!(holds)) {                                                    \
            fprintf(stderr, "cases: line %d: %s\n", __LINE__, #holds);     \
            exit(1);                                                       \
        }                                                                  \
    } while (0)

enum { DEPTH = 128, SIGNAL_EVERY = 32, RECORD_BYTES = 256, PEER_FD = 100 };

struct card {
    uint64_t address;
    uint32_t key, qp, lid;
};

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp *qp;
static unsigned char *buffer;
static struct card peer;
static int peer_socket;
static pid_t child;
static bool leads;

static void open_device(size_t bytes)
{
    CHECK(context = ibv_open_device(ibv_get_device_list(NULL)[0]));
    CHECK(pd = ibv_alloc_pd(context));
    CHECK(channel = ibv_create_comp_channel(context));
    CHECK(cq = ibv_create_cq(context, 2 * DEPTH, NULL, channel, 0));
    CHECK(buffer = calloc(1, bytes));
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC;
    CHECK(mr = ibv_reg_mr(pd, buffer, bytes, rights));
}

static void meet(void)
{
    char byte = 0;
    CHECK(write(peer_socket, &byte, 1) == 1 && read(peer_socket, &byte, 1) == 1);
}

/* The follower uses the last port, so that two ports are tested by having them. */
static void connect_to_peer(void)
{
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    CHECK(!ibv_query_device(context, &device));
    uint8_t port_number = leads ? 1 : device.phys_port_cnt;
    CHECK(!ibv_query_port(context, port_number, &port));
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {DEPTH, DEPTH, 1, 1, RECORD_BYTES}};
    CHECK(qp = ibv_create_qp(pd, &init));
    struct card mine = {(uintptr_t)buffer, mr->rkey, qp->qp_num, port.lid};
    CHECK(write(peer_socket, &mine, sizeof mine) == sizeof mine);
    CHECK(read(peer_socket, &peer, sizeof peer) == sizeof peer);
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT, .port_num = port_number, .path_mtu = IBV_MTU_4096,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
        .dest_qp_num = peer.qp, .ah_attr = {.dlid = peer.lid, .port_num = port_number},
        .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .timeout = 10, .retry_cnt = 7, .rnr_retry = 7};
    CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                         IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    meet();
}

/* The leader starts another copy of this program, and both connect. */
static void pair_up(char **arguments)
{
    peer_socket = PEER_FD;
    if (leads) {
        int ends[2];
        CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
        if ((child = fork()) == 0) {
            dup2(ends[1], PEER_FD);
            execl(arguments[0], arguments[0], arguments[1], arguments[2], "follow", NULL);
            _exit(1);
        }
        close(ends[1]);
        peer_socket = ends[0];
    }
    connect_to_peer();
}

static void part(void)
{
    int status = 0;
    meet();
    CHECK(!ibv_destroy_qp(qp) && !close(peer_socket));
    CHECK(!leads || (waitpid(child, &status, 0) == child && status == 0));
}

static int post(enum ibv_wr_opcode opcode, const void *local, uint32_t bytes, unsigned flags)
{
    struct ibv_sge sge = {(uintptr_t)local, bytes, mr->lkey};
    struct ibv_send_wr *refused, request = {
        .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = flags,
        .wr.rdma = {peer.address, peer.key}};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        request.wr.atomic.compare_add = 1;
        request.wr.atomic.rkey = peer.key;
    }
    return ibv_post_send(qp, &request, &refused);
}

static void post_receive(void)
{
    struct ibv_sge sge = {(uintptr_t)buffer, RECORD_BYTES, mr->lkey};
    struct ibv_recv_wr *refused, request = {.sg_list = &sge, .num_sge = 1};
    CHECK(!ibv_post_recv(qp, &request, &refused));
}

static enum ibv_wc_status await(void)
{
    struct ibv_wc done;
    while (ibv_poll_cq(cq, 1, &done) == 0) {}
    return done.status;
}

static void complete(enum ibv_wr_opcode opcode, uint32_t bytes)
{
    CHECK(!post(opcode, buffer, bytes, IBV_SEND_SIGNALED) && await() == IBV_WC_SUCCESS);
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* The floor under any transport: 8 inline bytes each way. */
static void ping_pong(enum ibv_wr_opcode opcode, uint64_t rounds)
{
    for (int posted = 0; posted < DEPTH / 2; posted++) post_receive();
    double start = seconds();
    for (uint64_t round = 1; round <= rounds; round++) {
        unsigned flags = IBV_SEND_INLINE | (round % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED);
        CHECK(!leads || !post(opcode, &round, sizeof round, flags));
        if (opcode == IBV_WR_SEND) post_receive();
        for (bool arrived = false; !arrived;) {
            struct ibv_wc done;
            bool polled = ibv_poll_cq(cq, 1, &done) == 1;
            CHECK(!polled || done.status == IBV_WC_SUCCESS);
            arrived = opcode == IBV_WR_SEND ? polled && done.opcode == IBV_WC_RECV
                                            : *(volatile uint64_t *)buffer == round;
        }
        CHECK(*(volatile uint64_t *)buffer == round);
        CHECK(leads || !post(opcode, &round, sizeof round, flags));
    }
    if (leads) printf("%.3f us one way\n", (seconds() - start) * 1e6 / rounds / 2);
}

/* Counts the records whose last byte shows before all the others. */
static void watch_records(int records)
{
    int torn = 0;
    for (int record = 1; record <= records; record++) {
        unsigned char mark = record, whole[RECORD_BYTES];
        memset(whole, mark, RECORD_BYTES);
        meet();
        if (!leads) {
            memcpy(buffer, whole, RECORD_BYTES);
            complete(IBV_WR_RDMA_WRITE, RECORD_BYTES);
            continue;
        }
        struct ibv_wc none;
        while (__atomic_load_n(&buffer[RECORD_BYTES - 1], __ATOMIC_ACQUIRE) != mark) {
            CHECK(ibv_poll_cq(cq, 1, &none) == 0);
        }
        torn += memcmp(buffer, whole, RECORD_BYTES) != 0;
    }
    if (leads) printf("promised=%d torn=%d\n", ibv_query_qp_data_in_order(qp, IBV_WR_RDMA_WRITE, 0), torn);
}

/* The follower sleeps throughout: in `read`, and then on its completion channel. */
static void serve_asleep(uint32_t bytes)
{
    if (!leads) {
        struct ibv_cq *woken;
        void *cookie;
        post_receive();
        CHECK(!ibv_req_notify_cq(cq, 0));
        meet();
        CHECK(poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, -1) == 1);
        CHECK(!ibv_get_cq_event(channel, &woken, &cookie) && woken == cq);
        ibv_ack_cq_events(cq, 1);
        CHECK(await() == IBV_WC_SUCCESS);
        return;
    }
    for (uint32_t at = 8; at < bytes; at++) buffer[at] = at % 251;
    complete(IBV_WR_RDMA_WRITE, bytes);
    complete(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    memset(buffer, 0, bytes);
    complete(IBV_WR_RDMA_READ, bytes);
    for (uint32_t at = 8; at < bytes; at++) CHECK(buffer[at] == at % 251);
    meet();
    complete(IBV_WR_SEND, 8);
    printf("word=%lu\n", *(uint64_t *)buffer);
}

/* The follower is killed in the middle of a stream of writes. */
static void outlive_peer(void)
{
    while (!leads) complete(IBV_WR_RDMA_WRITE, 1 << 20);
    complete(IBV_WR_RDMA_READ, 1 << 20);
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);
    CHECK(!post(IBV_WR_RDMA_WRITE, buffer, 8, IBV_SEND_SIGNALED));
    CHECK(await() == IBV_WC_RETRY_EXC_ERR);
    CHECK(!ibv_destroy_qp(qp) && !close(peer_socket));
}

static void overflow_send_queue(void)
{
    int accepted = 0;
    while (leads && !post(IBV_WR_RDMA_WRITE, buffer, 8, IBV_SEND_INLINE)) accepted++;
    if (leads) printf("accepted=%d\n", accepted);
}

int main(int count, char **arguments)
{
    CHECK(count >= 3);
    const char *name = arguments[1];
    long amount = atol(arguments[2]);
    leads = count == 3;
    bool kills = !strcmp(name, "kill"), sleeps = !strcmp(name, "asleep");
    open_device(sleeps ? amount : 1 << 20);
    if (kills || !strcmp(name, "churn")) {
        long peers = 0;
        for (; peers < (leads ? amount : 1); peers++) {
            pair_up(arguments);
            if (kills) {
                outlive_peer();
            } else {
                complete(IBV_WR_RDMA_WRITE, 8);
                part();
            }
        }
        if (leads) printf("peers=%ld\n", peers);
        return 0;
    }
    pair_up(arguments);
    if (sleeps) serve_asleep(amount);
    else if (!strcmp(name, "send")) ping_pong(IBV_WR_SEND, amount);
    else if (!strcmp(name, "write")) ping_pong(IBV_WR_RDMA_WRITE, amount);
    else if (!strcmp(name, "order")) watch_records(amount);
    else if (!strcmp(name, "overflow")) overflow_send_queue();
    else CHECK(!"the case has a known name");
    part();
    return 0;
}
