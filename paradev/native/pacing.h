/* Chooses between two ways of copying, by timing both as a rank goes.
 *
 * Cores that share a cache exchange data fastest through it. Between cores that do not, taking back
 * a line that the reader still holds is slower than writing straight to memory. Which case holds
 * changes whenever a rank is moved, unseen in a virtual machine. Whether a direct read beats two
 * copies depends on that too, and on whether the array has just been written. Each choice is a
 * rank's own, and changes no result.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    double seconds_per_byte[2];
    unsigned uses;
} Choice;

/* Whether to take the second way, whose time counts `handicap` times. Now and then it tries the worse. */
bool choose(Choice *choice, double handicap);

void learn(Choice *choice, bool way, double seconds_per_byte);

/* How a rank writes to shared memory: through the cache, or past it. */
typedef struct {
    Choice choice;
    double start;
    bool past_cache; /* for the current write */
} Pacing;

void begin_write(Pacing *pacing, size_t bytes);
void end_write(Pacing *pacing, size_t bytes);
