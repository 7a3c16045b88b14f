/* ob1 installs no headers, so the little that is read of its structures is found from the sizes
 * that their classes report, and checked against values that the caller already knows. */

#include "symbols.h"

#include <string.h>

/* How mca_pml_ob1_rdma_frag_t ends. */
struct fragment_end {
    size_t rdma_length;
    size_t rdma_bytes_remaining;
    const char *rdma_req;
    uint32_t retries;
    void *cbfunc;
    uint64_t rdma_offset;
    const void *local_address;
    void *local_handle;
    uint64_t remote_address;
    uint8_t remote_handle[MCA_BTL_REG_HANDLE_MAX_SIZE];
};

/* What mca_pml_base_request_t adds to ompi_request_t. */
struct request_end {
    int32_t req_pml_complete, req_free_called, req_type;
    void *req_comm, *req_datatype;
    opal_convertor_t req_convertor;
    void *req_addr;
    size_t req_count;
    int32_t req_peer, req_tag;
    void *req_proc;
    uint64_t req_sequence;
};

static size_t request_end_offset;
static const opal_class_t *convertor_class;

bool glue_requests_match(void)
{
    request_end_offset = glue_class_size("ompi_request_t_class");
    convertor_class = glue_symbol("opal_convertor_t_class");
    return request_end_offset + sizeof(struct request_end)
           == glue_class_size("mca_pml_base_request_t_class");
}

bool glue_is_ob1_fragment(const void *data)
{
    const opal_object_t *object = data;
    return NULL != object && 0 == strcmp(object->obj_class->cls_name, "mca_pml_ob1_rdma_frag_t");
}

ptrdiff_t glue_receive_room(const void *fragment, const void *local_address, size_t bytes)
{
    if (!glue_is_ob1_fragment(fragment)) {
        return -1;
    }
    const size_t size = ((const opal_object_t *) fragment)->obj_class->cls_sizeof;
    const struct fragment_end *end = (const void *) ((const char *) fragment + size - sizeof *end);
    if (size < sizeof *end || end->local_address != local_address || end->rdma_length != bytes) {
        return -1;
    }
    const struct request_end *request = (const void *) (end->rdma_req + request_end_offset);
    const opal_convertor_t *convertor = &request->req_convertor;
    if (convertor->super.obj_class != convertor_class) {
        return -1;
    }
    return convertor->local_size > end->rdma_offset ? convertor->local_size - end->rdma_offset : 0;
}
