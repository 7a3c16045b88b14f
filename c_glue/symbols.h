/* How the glue reaches Open MPI's variables. Each of its files includes this first.
 *
 * The loader binds variables as it loads the plug-in, and fails if one is missing or if the program
 * opened libmpi privately, as Python does. So they are looked up by name. */

#pragma once

#define VARIABLE(name) (*(__typeof__(&name)) dlsym(RTLD_DEFAULT, #name))

/* An inline function in Open MPI's headers reads this one. */
#define opal_uses_threads (*glue_uses_threads)

#include "glue.h"

#include <dlfcn.h>

#define opal_class_init_epoch VARIABLE(opal_class_init_epoch)

extern GlueHooks glue_hooks;

/* A symbol of libmpi or of a library that it needs, or NULL. */
void *glue_symbol(const char *name);

/* The size that the running Open MPI gives the objects of a class, or 0 if it has no such class. */
size_t glue_class_size(const char *class_name);

#define HAS_OUR_SIZE(type) (glue_class_size(#type "_class") == sizeof(type))
