/* Open MPI 5.0 does not install the headers of its thread package, though its other headers include
 * them. These declarations let those compile. The glue calls none, and checks a structure's
 * size before it reads past a lock. */

#pragma once

#include <pthread.h>
#include <sched.h>

#include "opal/class/opal_object.h"

typedef pthread_mutex_t opal_thread_internal_mutex_t;
typedef pthread_cond_t opal_thread_internal_cond_t;
typedef pthread_key_t opal_tsd_key_t;

int opal_thread_internal_mutex_trylock(opal_thread_internal_mutex_t *);
void opal_thread_internal_mutex_lock(opal_thread_internal_mutex_t *);
void opal_thread_internal_mutex_unlock(opal_thread_internal_mutex_t *);
int opal_tsd_get(opal_tsd_key_t, void **);

static inline void opal_thread_yield(void)
{
    sched_yield();
}
