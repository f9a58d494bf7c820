// Prefetches that are spread evenly over a loop's arithmetic. A burst of them would stall it.
#pragma once

#include "quant_formats.h"

#define TURN_LINES 4
#define TURN_BYTES (TURN_LINES * CACHE_LINE)

// Sweeps over STREAMS ranges of memory, side by side. A turn takes a line from each of TURN_LINES ranges.
typedef struct {
    const char *address;
    size_t spacing;  // From one range to the next.
    size_t pace;     // How far each sweep is past the one before. Under a line, it repeats itself.
} Prefetch;

// `last` is in the first range of a sweep's last turn.
INLINE void prefetch_turn(Prefetch *ahead, const char *last) {
    const char *address = ahead->address;
    size_t spacing = ahead->spacing;
    UNROLLED for (int i = 0; i < TURN_LINES; i++) __builtin_prefetch(address + i * spacing);
    int is_last = STREAMS == TURN_LINES || address >= last;
    ahead->address += is_last ? ahead->pace - (STREAMS - TURN_LINES) * spacing : TURN_LINES * spacing;
    OPAQUE(ahead->address);
}
