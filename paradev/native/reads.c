#define _GNU_SOURCE
#include "reads.h"

#include <errno.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

enum { BATCH = 64 };

Whereabouts whereabouts_of(const Stream *stream) {
    static uint64_t token, pid; /* A forked child cannot use a device, so the pid stays right. */
    if (!pid && getentropy(&token, sizeof token) == 0) pid = (uint64_t)getpid();
    return (Whereabouts){pid, token, &token, stream->parts, stream->count, stream->count ? stream->parts[0] : (Part){0}};
}

/* Each system call reads the token too, since a dead owner's pid may have gone to another process.
 * The vectors have room for it. */
static int read_vectors(const Whereabouts *source, struct iovec *local, struct iovec *remote, size_t count) {
    uint64_t token = 0;
    size_t bytes = sizeof token;
    for (size_t i = 0; i < count; i++) bytes += local[i].iov_len;
    local[count] = (struct iovec){&token, sizeof token};
    remote[count] = (struct iovec){(void *)source->token_address, sizeof token};
    ssize_t done = process_vm_readv((pid_t)source->pid, local, count + 1, remote, count + 1, 0);
    return done < 0 ? errno : (size_t)done != bytes ? EFAULT : token != source->token ? ESRCH : 0;
}

int read_directly(const Whereabouts *source, Range range) {
    struct iovec local[BATCH + 1], remote[BATCH + 1];
    Part theirs[BATCH];
    const Part *parts = range.stream->parts;
    if (source->count != range.stream->count) return EINVAL;
    Span span = {0};
    for (bool has_more = next_span(range, &span); has_more;) {
        size_t first = (size_t)(span.part - parts), known = least(BATCH, source->count - first), count = 0;
        int error = 0;
        if (source->count == 1) {
            theirs[0] = source->only;
        } else {
            local[0] = (struct iovec){theirs, known * sizeof(Part)};
            remote[0] = (struct iovec){(void *)(source->parts + first), known * sizeof(Part)};
            if ((error = read_vectors(source, local, remote, 1))) return error;
        }
        for (; has_more && span.part < parts + first + known; has_more = next_span(range, &span), count++) {
            const Part *part = &theirs[span.part - parts - first];
            if (part->bytes != span.part->bytes) return EINVAL;
            local[count] = (struct iovec){span.part->output + span.in_part, span.bytes};
            remote[count] = (struct iovec){(void *)((uintptr_t)part->input + span.in_part), span.bytes};
        }
        if ((error = read_vectors(source, local, remote, count))) return error;
    }
    return 0;
}
