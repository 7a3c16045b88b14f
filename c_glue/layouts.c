/* Two builds of one release can lay a structure out differently, and nothing else would notice. */

#include "symbols.h"

#include <string.h>

#include "opal/util/proc.h"

bool glue_sizes_match(void)
{
    return HAS_OUR_SIZE(mca_btl_base_descriptor_t) && HAS_OUR_SIZE(opal_proc_t)
           && HAS_OUR_SIZE(opal_convertor_t) && HAS_OUR_SIZE(opal_datatype_t);
}

/* Packs two bytes that are `stride` apart, behind a gap, and reads the fields that `sendi` uses. */
static bool packs_two_bytes(ptrdiff_t stride)
{
    enum { GAP = 3 };
    const uint8_t source[] = {10, 11, 12, 13, 14, 15};
    uint8_t packed[2] = {0};
    opal_datatype_t *type = opal_datatype_create(2);
    opal_datatype_add(type, &VARIABLE(opal_datatype_uint1), 2, GAP, stride);
    opal_datatype_commit(type);
    opal_convertor_t *convertor = opal_convertor_create(opal_proc_local_get()->proc_arch, 0);
    opal_convertor_prepare_for_send(convertor, type, 1, source);

    bool matches = convertor->pDesc == type && convertor->pBaseBuf == source
                   && 0 == convertor->bConverted && GAP == type->true_lb
                   && sizeof packed == convertor->local_size
                   && (1 == stride) == !!(convertor->flags & CONVERTOR_NO_OP)
                   && glue_pack(convertor, packed, sizeof packed) == sizeof packed
                   && packed[0] == source[GAP] && packed[1] == source[GAP + stride];
    OBJ_RELEASE(convertor);
    OBJ_RELEASE(type);
    return matches;
}

bool glue_convertor_matches(void)
{
    return packs_two_bytes(1) && packs_two_bytes(2);
}
