#include "pacing.h"

#include "rounds.h"

enum { TIMED_BYTES = 16 << 10, WRITES_PER_TRIAL = 64 };

/* Writing past the cache also slows the reader, which the writer's clock does not show. */
static const double HANDICAP = 1.25;

void begin_write(Pacing *pacing, size_t bytes) {
    pacing->past_cache = false;
    if (bytes < TIMED_BYTES) return;
    bool is_better = HANDICAP * pacing->seconds_per_byte[true] < pacing->seconds_per_byte[false];
    pacing->past_cache = is_better != (++pacing->writes % WRITES_PER_TRIAL == 0);
    pacing->start = now();
}

void end_write(Pacing *pacing, size_t bytes) {
    if (bytes < TIMED_BYTES) return;
    double cost = (now() - pacing->start) / (double)bytes;
    double *known = &pacing->seconds_per_byte[pacing->past_cache];
    /* An interruption only ever adds time, so believe good news at once and bad news slowly. */
    *known = cost < *known || *known == 0 ? cost : (cost < 1.5 * *known ? cost : 1.5 * *known);
}
