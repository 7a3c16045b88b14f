/* Preloaded, it gives every thread as much data as a Fortran program's threadprivate arrays can. */
__thread char large_thread_local[4 << 20];
