/* What the loaded libraries import from each other, as the dynamic linker has resolved it. */
#pragma once

#include <stdbool.h>

/* Has the library that holds the address `inside` call `function` wherever it calls the import
 * `name`. No other library is affected. False if it has no such import. A NULL `function` only asks. */
bool redirect_import(const void *inside, const char *name, void *function);

/* Gives the file name of a library that can send or receive through MPI, or NULL. It leaves out
 * MPI's own parts, and the library that holds the address `known`. */
const char *other_mpi_user(const void *known);
