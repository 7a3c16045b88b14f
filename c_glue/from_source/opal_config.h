/* Takes the place of the header that Open MPI's configure writes, for builds from OMPI_SOURCE.
 * build.rs defines the version and the few options that change a structure, as the installation
 * reports them. The rest holds on any 64-bit Linux. */

#ifndef OPAL_CONFIG_H
#define OPAL_CONFIG_H

#define _GNU_SOURCE 1

#include <arpa/inet.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

#define HAVE_UNISTD_H 1
#define HAVE_UNIX_BYTESWAP 1
#define HAVE_ASPRINTF 1
#define HAVE_VASPRINTF 1
#define HAVE_SNPRINTF 1
#define HAVE_VSNPRINTF 1
#define HAVE_DECL_AF_UNSPEC 1
#define HAVE_DECL_PF_UNSPEC 1
#define HAVE_DECL_AF_INET6 1
#define HAVE_DECL_PF_INET6 1

#define SIZEOF_INT __SIZEOF_INT__
#define SIZEOF_LONG __SIZEOF_LONG__
#define SIZEOF_SIZE_T __SIZEOF_SIZE_T__
#define SIZEOF_VOID_P __SIZEOF_POINTER__
#define OPAL_COUNT_TYPE long long
#define OPAL_MAX_OBJECT_NAME 64
#define OPAL_C_HAVE_BUILTIN_EXPECT 1
#define OPAL_C_HAVE_VISIBILITY 1
#define OPAL_HAVE_ATTRIBUTE_ALIGNED 1
#define OPAL_HAVE_ATTRIBUTE_VISIBILITY 1

/* The compiler's own atomics, as 5.0 and 4.1 ask for them. */
#define OPAL_USE_GCC_BUILTIN_ATOMICS 1
#define OPAL_ASSEMBLY_BUILTIN OPAL_BUILTIN_GCC

/* The glue uses nothing of hwloc or libevent, whose headers a site may lack. */
#define OPAL_MCA_HWLOC_H
#define OPAL_MCA_EVENT_H
#define OPAL_UTIL_EVENT_H
typedef uint16_t opal_hwloc_locality_t;
typedef struct event_base opal_event_base_t;

#include "opal_config_bottom.h"

#endif
