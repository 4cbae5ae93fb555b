/* Reading another process's arrays where they lie, which takes one copy and not two.
 *
 * The reader never writes to the owner, so an owner may give up at any time. What was read then
 * may be anything, and a reader must learn afterwards that the owner was still waiting for it.
 */
#pragma once

#include <errno.h>
#include <stdint.h>

#include "ranges.h"

enum { READ_BYTES = 4 << 20 }; /* of one system call, which nothing can interrupt */

/* Says where a process has a stream. */
typedef struct {
    uint64_t pid, token; /* the token lies at `token_address` in this process, and in no stranger */
    const void *token_address;
    const Part *parts;
    size_t count;
    Part only; /* spares reading `parts` if there is just one */
} Whereabouts;

Whereabouts whereabouts_of(const Stream *stream);

/* Fills the outputs of a range from the inputs of a stream whose parts are alike. Gives 0, or the
 * error: ESRCH if the owner is gone, one that `is_forbidden`, or another. */
int read_directly(const Whereabouts *source, Range range);

/* Whether that error says that the system allows no such reads. */
static inline bool is_forbidden(int error) { return error == EPERM || error == ENOSYS; }
