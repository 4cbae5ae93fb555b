/* MPI_Abort under `paradev run`.
 *
 * With fault tolerance, Open MPI ends only the rank that aborts, and its peers would carry on
 * without it. So the bootstrap loads this library globally before MPI, and the linker binds every
 * caller to these functions. They leave the ending of the job to the supervisor. Python loads the
 * library locally, so no other process is affected.
 */

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

enum { PATIENCE_SECONDS = 10 };

static _Noreturn void abort_job(int code) {
    const char *supervisor = getenv("PARADEV_SUPERVISOR_FD");
    if (supervisor) dprintf(atoi(supervisor), "{\"event\": \"aborted\", \"code\": %d}\n", code);
    /* Were we to leave first, peers would start to recover from our death. */
    for (int second = 0; supervisor && second < PATIENCE_SECONDS; second++) sleep(1);
    _exit(code);
}

/* A communicator is a pointer or an int, which are passed alike. */
EXPORTED int MPI_Abort(void *communicator, int code) { abort_job(code); }

/* Open MPI calls this for callers that go round MPI_Abort's symbol: Fortran, and ctypes. */
EXPORTED int PMIx_Abort(int code, const char *message, void *processes, size_t count) {
    if (message && *message) fprintf(stderr, "%s\n", message);
    abort_job(code);
}
