#include "pacing.h"

#include "rounds.h"

enum { TIMED_BYTES = 16 << 10, USES_PER_TRIAL = 64 };

/* Writing past the cache also slows the reader, which the writer's clock does not show. */
static const double HANDICAP = 1.25;

bool choose(Choice *choice, double handicap) {
    bool is_better = handicap * choice->seconds_per_byte[true] < choice->seconds_per_byte[false];
    return is_better != (++choice->uses % USES_PER_TRIAL == 0);
}

void learn(Choice *choice, bool way, double cost) {
    double *known = &choice->seconds_per_byte[way];
    /* An interruption only ever adds time, so believe good news at once and bad news slowly. */
    *known = cost < *known || *known == 0 ? cost : (cost < 1.5 * *known ? cost : 1.5 * *known);
}

void begin_write(Pacing *pacing, size_t bytes) {
    pacing->past_cache = bytes >= TIMED_BYTES && choose(&pacing->choice, HANDICAP);
    if (bytes >= TIMED_BYTES) pacing->start = now();
}

void end_write(Pacing *pacing, size_t bytes) {
    if (bytes >= TIMED_BYTES) learn(&pacing->choice, pacing->past_cache, (now() - pacing->start) / (double)bytes);
}
