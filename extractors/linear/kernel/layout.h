/* The sizes and structures that the kernel's parts share.
 *
 * Integers are handled in 32-bit words, each of two int16 or four int8. A layer's inputs are cut into blocks of
 * words, and its outputs into panels. One panel's block of weights stays in the first-level cache while all tokens
 * pass by, a tile at a time. */
#pragma once

#include <immintrin.h>
#include <stdint.h>

#define AVX2 __attribute__((target("avx2,fma")))

enum { BLOCK_WORDS = 128, TILE_TOKENS = 8, PANEL_OUTPUTS = 32 };

/* A tile's exact integer sums. Unsigned, since partial sums may wrap. */
typedef uint32_t Sums[TILE_TOKENS][PANEL_OUTPUTS];

/* One block of the inputs of one tile of tokens. */
typedef struct {
    uint32_t words[TILE_TOKENS][BLOCK_WORDS];
    float scales[TILE_TOKENS];
    uint32_t terms[TILE_TOKENS]; /* int16: Winograd's term. int8: the level that stands for zero. */
} TokenBlock;

/* One block of the weights of one panel. */
typedef struct {
    uint32_t words[BLOCK_WORDS][PANEL_OUTPUTS];
    float scales[PANEL_OUTPUTS];
    uint32_t terms[PANEL_OUTPUTS]; /* int16: Winograd's term. int8: the sum of the weights. */
} WeightBlock;

/* Memory that a tile fetches into the cache while it multiplies, `step` bytes further with each turn of its loop. */
typedef struct {
    uintptr_t address, step;
} Ahead;

/* A turn takes 4 words of 4 tokens by 16 outputs. */
enum { TURN_TOKENS = 4, TILE_TURNS = BLOCK_WORDS / 4 * (TILE_TOKENS / TURN_TOKENS) * (PANEL_OUTPUTS / 16) };

/* Multiplies the first `words` words of two blocks, for the first `rows` tokens or more. `words` is a positive
 * multiple of 4. */
typedef void Tile(const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t parts_of(int64_t total, int64_t part) { return (total + part - 1) / part; }
