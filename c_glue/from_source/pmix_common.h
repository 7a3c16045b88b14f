/* The template in the PMIx that comes with Open MPI 5.0's source is valid C as it stands. */
#include <pmix_common.h.in>
