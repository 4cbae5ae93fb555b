/* Chooses how a rank writes to its slots.
 *
 * Cores that share a cache exchange data fastest through it. Between cores that do not, taking back
 * a line that the reader still holds is slower than writing straight to memory. Which case holds
 * changes whenever a rank is moved, unseen in a virtual machine, so a rank times both ways as it
 * goes. The choice is its own, and changes no result.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    double seconds_per_byte[2]; /* through the cache, and past it */
    double start;
    unsigned writes;
    bool past_cache; /* for the current write */
} Pacing;

void begin_write(Pacing *pacing, size_t bytes);
void end_write(Pacing *pacing, size_t bytes);
