/* Chooses between two ways of copying, by timing them as a rank goes.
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
    float seconds_per_byte[2];
    unsigned uses, trial_start;
    unsigned pause; /* between trials, in lengths of one */
    bool best; /* It stays during a trial. */
} Choice;

/* Whether to take the second way. It gives the faster, and now and then the other, to see again. */
bool choose(Choice *choice, size_t bytes);

void learn(Choice *choice, bool way, double seconds, size_t bytes);

/* A choice for each power of two of the bytes. */
typedef struct {
    Choice by_size[48];
} Choices;

static inline Choice *choice_for(Choices *choices, size_t bytes) { return &choices->by_size[63 - __builtin_clzl(bytes | 1)]; }

/* Copies into memory that another process is to read, and into this one's own. */
void copy_for_peer(char *to, const char *from, size_t bytes);
void copy_for_self(char *to, const char *from, size_t bytes);

/* The same, into an array that is too large for the cache. */
void copy_for_later(char *to, const char *from, size_t bytes);
