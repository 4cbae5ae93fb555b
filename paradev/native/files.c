/* Keeps paradev's threads away from Open MPI's requests for files.
 *
 * Open MPI frees those without a lock, while any thread that polls may be walking their list. So a
 * program with one thread of its own would crash because of ours. Once the walk has been registered,
 * we put one in its place that our threads skip.
 */
#define _GNU_SOURCE
#include "files.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef int Walk(void);

static Walk *walk;
static int (*add_walk)(Walk *), (*remove_walk)(Walk *);
static const bool *_Atomic is_registered; /* NULL with other libraries */
static _Thread_local bool is_our_thread;

static int walk_unless_ours(void) { return is_our_thread || !*is_registered ? 0 : walk(); }

void find_file_requests(void *inside_mpi) {
    Dl_info found;
    void *library = !is_registered && dladdr(inside_mpi, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) return;
    walk = dlsym(library, "mca_common_ompio_progress");
    add_walk = dlsym(library, "opal_progress_register");
    remove_walk = dlsym(library, "opal_progress_unregister");
    if (walk && add_walk && remove_walk) is_registered = dlsym(library, "mca_common_ompio_progress_is_registered");
}

void avoid_file_requests(void) {
    static atomic_flag is_replaced;
    is_our_thread = true;
    if (!is_registered || !*is_registered || atomic_flag_test_and_set(&is_replaced)) return;
    add_walk(walk_unless_ours);
    remove_walk(walk);
}
