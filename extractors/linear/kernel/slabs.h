/* Memory for packed weights. Layers share slabs of huge pages, since most layers are smaller than one such page, and
 * faulting in small pages takes three times as long as the packing itself. The caller holds Python's global lock. */
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "layout.h"

enum { HUGE_PAGE_BYTES = 2 << 20, SLAB_BYTES = 32 << 20, LINE_BYTES = 64 };

/* A slab's header, which takes the slab's first cache line. */
typedef struct Slab {
    int64_t size, used, users;
} Slab;

static Slab *open_slab;

/* Returns memory that begins at a cache line and sets `slab` to where it lies, or returns NULL. */
static void *take_from_slab(int64_t bytes, Slab **slab) {
    bytes = LINE_BYTES * parts_of(bytes, LINE_BYTES);
    if (!open_slab || open_slab->used + bytes > open_slab->size) {
        const int64_t size = SLAB_BYTES * parts_of(LINE_BYTES + bytes, SLAB_BYTES);
        Slab *fresh = aligned_alloc(HUGE_PAGE_BYTES, (size_t)size);
        if (!fresh) return NULL;
#ifdef MADV_HUGEPAGE
        madvise(fresh, (size_t)size, MADV_HUGEPAGE);
#endif
        *fresh = (Slab){.size = size, .used = LINE_BYTES};
        open_slab = fresh;
    }
    *slab = open_slab;
    open_slab->users++;
    open_slab->used += bytes;
    return (char *)open_slab + open_slab->used - bytes;
}

/* Frees a slab once no layer has weights in it. */
static void leave_slab(Slab *slab) {
    if (!slab || --slab->users) return;
    if (slab == open_slab) open_slab = NULL;
    free(slab);
}
