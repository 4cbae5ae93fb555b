#include "pacing.h"

#include "kernels.h"
#include "rounds.h"

enum { TIMED_BYTES = 4 << 10, FIRST_USES = 4, USES_PER_TIMING = 8 };

/* Writing past the cache also slows the reader, which the writer's clock does not show. */
static const double HANDICAP = 2;

static bool is_trial_due(const Choice *choice) { return choice->uses < FIRST_USES || (int)(choice->uses - choice->next_trial) >= 0; }

bool choose(Choice *choice) {
    const float *costs = choice->seconds_per_byte;
    bool is_trial = is_trial_due(choice), best = costs[true] < costs[false];
    unsigned use = choice->uses++;
    if (use < FIRST_USES) return use % 2; /* each twice, since a first use meets cold memory */
    if (!is_trial) return best;
    /* The worse the other way is, the rarer its trials, so that they cost about one part in a hundred. */
    float loss = costs[!best] / costs[best] - 1;
    choice->next_trial = use + 16 + (unsigned)(100 * (loss < 4 ? loss : 4));
    return !best;
}

void learn(Choice *choice, bool way, double seconds, size_t bytes) {
    float cost = (float)(seconds / (double)bytes), *known = &choice->seconds_per_byte[way];
    /* An interruption only ever adds time, so believe good news at once and bad news slowly. */
    *known = *known == 0 || cost < 1.125f * *known ? cost : 1.125f * *known;
}

void copy_for_peer(Choices *choices, char *to, const char *from, size_t bytes) {
    if (bytes < TIMED_BYTES) return copy_bytes(to, from, bytes);
    Choice *choice = choice_for(choices, bytes);
    bool is_timed = is_trial_due(choice) || choice->uses % USES_PER_TIMING == 0, past_cache = choose(choice);
    double start = is_timed ? now() : 0;
    (past_cache ? copy_past_cache : copy_whole_lines)(to, from, bytes);
    if (past_cache) finish_copies();
    if (is_timed) learn(choice, past_cache, (now() - start) * (past_cache ? HANDICAP : 1), bytes);
}
