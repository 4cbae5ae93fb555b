#include "pacing.h"

#include "kernels.h"
#include "rounds.h"

enum { TIMED_BYTES = 4 << 10, USES_PER_TIMING = 4, TRIAL_BYTES = 1 << 20, LONGEST_PAUSE = 100 };

/* A way's first uses meet cold memory, and what the other way has left in the caches. */
static unsigned trial_uses(size_t bytes) { return bytes < TRIAL_BYTES / 16 ? 16 : 2 + (unsigned)(TRIAL_BYTES / bytes); }

bool choose(Choice *choice, size_t bytes) {
    const float *costs = choice->seconds_per_byte;
    unsigned use = choice->uses++, length = trial_uses(bytes);
    if (!use) choice->trial_start = length;
    int since = (int)(use - choice->trial_start);
    if (since >= 0 && since < (int)length) return !choice->best;
    bool has_changed = costs[!choice->best] && costs[!choice->best] < costs[choice->best];
    if (has_changed || since >= 0) {
        /* A new best may owe its place to a passing trouble of the other, so it has to earn long pauses. */
        choice->best ^= has_changed;
        choice->pause = has_changed ? 1 : choice->pause < LONGEST_PAUSE ? 4 * choice->pause + 4 : choice->pause;
        choice->trial_start = use + length * choice->pause;
    }
    return choice->best;
}

void learn(Choice *choice, bool way, double seconds, size_t bytes) {
    float cost = (float)(seconds / (double)bytes), *known = &choice->seconds_per_byte[way];
    /* An interruption only ever adds time, so believe good news at once and bad news slowly. */
    *known = *known == 0 || cost < 1.0625f * *known ? cost : 1.0625f * *known;
}

typedef void Copy(char *to, const char *from, size_t bytes);

/* Threads may race for the choices, which at worst makes a copy slow. */
static void copy_either_way(Choices *choices, Copy *other, double handicap, char *to, const char *from, size_t bytes) {
    if (bytes < TIMED_BYTES) return copy_bytes(to, from, bytes);
    Choice *choice = choice_for(choices, bytes);
    bool is_timed = choice->uses % USES_PER_TIMING == 0, is_other = choose(choice, bytes);
    double start = is_timed ? now() : 0;
    (is_other ? other : copy_whole_lines)(to, from, bytes);
    if (is_timed) learn(choice, is_other, (now() - start) * (is_other ? handicap : 1), bytes);
}

void copy_for_peer(char *to, const char *from, size_t bytes) {
    static Choices choices;
    /* Writing past the cache also slows the reader, which the writer's clock does not show. */
    copy_either_way(&choices, copy_past_cache, 2, to, from, bytes);
}

void copy_for_self(char *to, const char *from, size_t bytes) {
    static Choices choices;
    /* The loop is for processors whose own copy is far slower at some alignments. */
    copy_either_way(&choices, copy_bytes, 1.25, to, from, bytes);
}

void copy_for_later(char *to, const char *from, size_t bytes) {
    static Choices choices;
    /* Writing through the cache also pushes out what the other copies need. */
    copy_either_way(&choices, copy_past_cache, 0.7, to, from, bytes);
}
