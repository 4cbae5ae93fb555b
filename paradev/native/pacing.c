#include "pacing.h"

#include "kernels.h"
#include "rounds.h"

enum { TIMED_BYTES = 4 << 10, USES_PER_TRIAL = 32, USES_PER_TIMING = 4 };

/* Writing past the cache also slows the reader, which the writer's clock does not show. */
static const double HANDICAP = 2;

int choose(Choice *choice, int ways) {
    unsigned use = choice->uses++;
    if (use < 2 * (unsigned)ways) return (int)use % ways; /* twice, since a first use meets cold memory */
    int best = 0;
    for (int way = 1; way < ways; way++)
        if (choice->seconds_per_byte[way] < choice->seconds_per_byte[best]) best = way;
    return use % USES_PER_TRIAL ? best : (best + 1 + (int)(use / USES_PER_TRIAL % (unsigned)(ways - 1))) % ways;
}

void learn(Choice *choice, int way, double seconds, size_t bytes) {
    float cost = (float)(seconds / (double)bytes), *known = &choice->seconds_per_byte[way];
    /* An interruption only ever adds time, so believe good news at once and bad news slowly. */
    *known = *known == 0 || cost < 1.125f * *known ? cost : 1.125f * *known;
}

void copy_for_peer(Choices *choices, char *to, const char *from, size_t bytes) {
    static void (*const ways[])(char *, const char *, size_t) = {copy_whole_lines, copy_bytes, copy_past_cache};
    if (bytes < TIMED_BYTES) return copy_bytes(to, from, bytes);
    Choice *choice = choice_for(choices, bytes);
    bool is_timed = choice->uses < 2 * MOST_WAYS || choice->uses % USES_PER_TIMING == 0;
    int way = choose(choice, MOST_WAYS);
    double start = is_timed ? now() : 0;
    ways[way](to, from, bytes);
    finish_copies();
    if (is_timed) learn(choice, way, (now() - start) * (ways[way] == copy_past_cache ? HANDICAP : 1), bytes);
}
