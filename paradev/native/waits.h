/* The means of waiting for another process: spinning, and sleeping on a bell in shared memory. */
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPINS = 400 };

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns at once if the bell no longer holds the value `heard`. */
static inline void sleep_on(_Atomic uint32_t *bell, uint32_t heard, double seconds) {
    struct timespec nap = {0, (long)(1e9 * (seconds < 0.5 ? seconds : 0.5))};
    syscall(SYS_futex, bell, FUTEX_WAIT, heard, &nap, NULL, 0);
}

static inline void wake_sleepers(_Atomic uint32_t *bell) {
    atomic_fetch_add(bell, 1);
    syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
