/* See imports.h. */
#define _GNU_SOURCE
#include "imports.h"

#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct dl_phdr_info Library;
typedef bool Visit(const Library *library, const char *name, void **slot, void *context);

static bool holds(const Library *library, unsigned segment_type, const void *address) {
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == segment_type && (uintptr_t)address - library->dlpi_addr - part->p_vaddr < part->p_memsz) return true;
    return false;
}

static uintptr_t dynamic_value(const Library *library, int tag) {
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_DYNAMIC)
            for (const ElfW(Dyn) *entry = (void *)(library->dlpi_addr + part->p_vaddr); entry->d_tag; entry++)
                if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* Some linkers add the library's base to these entries, and others leave that to the reader. */
static const void *dynamic_table(const Library *library, int tag) {
    uintptr_t address = dynamic_value(library, tag);
    return (void *)(address < library->dlpi_addr ? address + library->dlpi_addr : address);
}

/* Visits each slot that holds the address of an import. True if any visit gave true. */
static bool visit_imports(const Library *library, Visit *visit, void *context) {
    static const int tables[2][2] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    bool found = false;
    for (int table = 0; table < 2; table++) {
        const ElfW(Rela) *entries = dynamic_table(library, tables[table][0]);
        size_t count = dynamic_value(library, tables[table][1]) / sizeof *entries;
        for (size_t i = 0; i < count; i++) {
            const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(entries[i].r_info)];
            if (symbol != symbols && symbol->st_shndx == SHN_UNDEF)
                found |= visit(library, names + symbol->st_name, (void **)(library->dlpi_addr + entries[i].r_offset), context);
        }
    }
    return found;
}

typedef struct {
    const void *inside;
    const char *name;
    void *function;
} Redirection;

static bool rewrite_slot(const Library *library, const char *name, void **slot, void *context) {
    const Redirection *wish = context;
    if (strcmp(name, wish->name)) return false;
    if (!wish->function) return true;
    size_t size = (size_t)getpagesize();
    char *page = (char *)((uintptr_t)slot / size * size);
    if (mprotect(page, size, PROT_READ | PROT_WRITE)) return false;
    *slot = wish->function;
    /* The linker seals only the pages that lie in this segment to their end. */
    if (holds(library, PT_GNU_RELRO, page + size - 1)) mprotect(page, size, PROT_READ);
    return true;
}

static int redirect_in(Library *library, size_t size, void *wish) {
    return holds(library, PT_LOAD, ((Redirection *)wish)->inside) && visit_imports(library, rewrite_slot, wish);
}

bool redirect_import(const void *inside, const char *name, void *function) {
    return dl_iterate_phdr(redirect_in, &(Redirection){inside, name, function});
}

/* The lower-case names are Fortran's. */
static bool moves_messages(const Library *library, const char *name, void **slot, void *context) {
    return !strncasecmp(name, "MPI_", 4) && (strcasestr(name, "send") || strcasestr(name, "recv"));
}

typedef struct {
    const void *known;
    unsigned long long changes; /* how many libraries had been loaded or unloaded at the last search */
    const char *found;
    bool has_begun;
} Search;

static int search_in(Library *library, size_t size, void *context) {
    Search *search = context;
    if (!search->has_begun) {
        if (search->changes == library->dlpi_adds + library->dlpi_subs) return true;
        *search = (Search){search->known, library->dlpi_adds + library->dlpi_subs, NULL, true};
    }
    const char *slash = strrchr(library->dlpi_name, '/'), *file = slash ? slash + 1 : "the program";
    bool is_part_of_mpi = !strncmp(file, "libmpi", 6) || strstr(file, "mca_");
    if (is_part_of_mpi || holds(library, PT_LOAD, search->known) || !visit_imports(library, moves_messages, NULL)) return false;
    search->found = file;
    return true;
}

const char *other_mpi_user(const void *known) {
    static Search search;
    search.known = known, search.has_begun = false;
    dl_iterate_phdr(search_in, &search);
    return search.found;
}
