/* Matrix products in int16: rounding a row, and multiplying a tile of rows by a panel of outputs.
 *
 * A row is cut into blocks, and each block is scaled to a Euclidean norm of BLOCK_NORM. Rounding adds at most 8 to
 * that, so every value fits 16 bits, and by Cauchy-Schwarz no inner product overflows, whatever the values.
 *
 * Integers are handled in words of two. One block of a tile has a line of scales, and then for each line's worth of
 * the block a line from every row. One block of a panel has the outputs' scales, and then every output's first word,
 * every output's second word, and so on. */
#pragma once

#include "vectors.h"

/* A tile's sums take three quarters of the registers. */
enum { TILE_ROWS = 3 * LANES / 4, PANEL = 2 * LANES, BLOCK = 256, LINE_WORDS = 16, LINE_VALUES = 32, MOST_ROUNDED = 16 };
static const float BLOCK_NORM = 32750;

typedef Floats Totals[TILE_ROWS][2];

static inline int64_t in_whole_lines(int64_t length) { return LINE_VALUES * parts_of(length, LINE_VALUES); }

static inline int64_t tile_words(int64_t length) { return LINE_WORDS + TILE_ROWS * in_whole_lines(length) / 2; }

static inline int64_t panel_words(int64_t length) { return PANEL * (1 + in_whole_lines(length) / 2); }

/* Where rounded blocks go: the first one's first line and its scale, and the words from one to the next of each. */
typedef struct {
    int32_t *lines, *scales;
    int64_t line_step, block_step, scale_step;
} Rounded;

/* Keeps a sum for each place in a line, and adds those up by halves, so that every instruction set gives the same bits. */
INLINE float sum_of_squares(const float *values, int64_t length) {
    enum { PARTS = LINE_VALUES / LANES };
    Floats sums[PARTS] = {0};
    for (; length >= LINE_VALUES; values += LINE_VALUES, length -= LINE_VALUES)
#pragma GCC unroll 4
        for (int part = 0; part < PARTS; part++) sums[part] = multiply_add(load(values + part * LANES), load(values + part * LANES), sums[part]);
#pragma GCC unroll 4
    for (int part = 0; part < PARTS; part++) {
        if (length <= part * LANES) break;
        const Floats rest = load_some(values + part * LANES, length - part * LANES);
        sums[part] = multiply_add(rest, rest, sums[part]);
    }
    Floats sum = PARTS == 2 ? sums[0] + sums[1] : (sums[0] + sums[PARTS / 2]) + (sums[1] + sums[PARTS - 1]);
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2) sum += swapped(sum, distance);
    return sum[0];
}

/* Rounds the values from `first` to `first + length` of each of `count` rows, at most MOST_ROUNDED, as a block. Taking
 * them together hides the delay of roots and divisions. A block's scale is not finite if a value is not. */
SIMD __attribute__((noinline)) static void round_blocks(const float *const *rows, int count, int64_t first, int64_t length, const Rounded *given_to) {
    const Rounded to = *given_to;
    float squares[MOST_ROUNDED] = {0}, gains[MOST_ROUNDED], scales[MOST_ROUNDED];
    for (int row = 0; row < count; row++) squares[row] = sum_of_squares(rows[row] + first, length);
    for (int row = 0; row < MOST_ROUNDED; row += LANES) {
        /* The small term covers squares that vanish, and a block of zeros. */
        const Floats norms = INTRINSIC(sqrt_ps)(load(squares + row) + 1e-30f);
        store(gains + row, BLOCK_NORM / norms);
        store(scales + row, norms * (1 / BLOCK_NORM));
    }
    for (int row = 0; row < count; row++) {
        const float *at = rows[row] + first, *stop = at + length, gain = gains[row];
        int32_t *line = to.lines + row * to.block_step;
        for (; stop - at >= LINE_VALUES; at += LINE_VALUES, line += to.line_step)
            for (int part = 0; part < LINE_VALUES; part += 2 * LANES)
                store_shorts(line + part / 2, load(at + part) * gain, load(at + part + LANES) * gain);
        for (; at < stop; at += 2 * LANES, line += LANES)
            store_shorts(line, load_some(at, stop - at) * gain, load_some(at + LANES, stop - at - LANES) * gain);
        memcpy(to.scales + row * to.scale_step, scales + row, sizeof(float));
    }
}

#ifdef WIDE
/* Adds a tile's products with a panel, up to the weights at `stop`, to the sums of the low and the high outputs. With
 * each two words it fetches memory at `ahead` into the cache, and moves that by `step` bytes. */
INLINE void sum_products(const int32_t *words, const int32_t *weights, const int32_t *stop, uintptr_t ahead, uintptr_t step, Ints *low, Ints *high) {
#pragma GCC unroll 12
    for (int row = 0; row < TILE_ROWS; row++) low[row] = high[row] = (Ints){0};
    do {
        __builtin_prefetch((const void *)(ahead += step), 0, 2);
#pragma GCC unroll 2
        for (int word = 0; word < 2; word++, words++, weights += PANEL) {
            const Ints low_weights = (Ints)load_words(weights), high_weights = (Ints)load_words(weights + LANES);
#pragma GCC unroll 12
            for (int row = 0; row < TILE_ROWS; row++) {
                const Ints pair = (Ints)_mm512_set1_epi32(words[row * LINE_WORDS]);
                __asm__("vpdpwssd %2, %1, %0" : "+v"(low[row]) : "v"(pair), "v"(low_weights));
                __asm__("vpdpwssd %2, %1, %0" : "+v"(high[row]) : "v"(pair), "v"(high_weights));
            }
        }
        /* Tiles are aligned, so this is the end of a line. */
        if ((uintptr_t)words % (4 * LINE_WORDS) == 0) words += (TILE_ROWS - 1) * LINE_WORDS;
    } while (weights < stop);
}
#else
#ifdef AVX_VNNI
#define ADD_PRODUCTS(weights, sum) "%{vex%} vpdpwssd %%ymm" #weights ", %%ymm14, %[" sum "]\n"
#else
#define ADD_PRODUCTS(weights, sum) "vpmaddwd %%ymm" #weights ", %%ymm14, %%ymm15\n vpaddd %%ymm15, %[" sum "], %[" sum "]\n"
#endif
#define EACH_ROW(DO, word) DO(0, word) DO(1, word) DO(2, word) DO(3, word) DO(4, word) DO(5, word)
#define CLEAR_ROW(row, _) "vpxor %[low" #row "], %[low" #row "], %[low" #row "]\n vpxor %[high" #row "], %[high" #row "], %[high" #row "]\n"
#define ONE_ROW(row, word) "vpbroadcastd 64*" #row "+4*" #word "(%[words]), %%ymm14\n" ADD_PRODUCTS(12, "low" #row) ADD_PRODUCTS(13, "high" #row)
#define ONE_WORD(word) "vmovdqu 64*" #word "(%[weights]), %%ymm12\n vmovdqu 64*" #word "+32(%[weights]), %%ymm13\n" EACH_ROW(ONE_ROW, word)
#define SUMS_OF(row, _) [low##row] "=&x"(low[row]), [high##row] "=&x"(high[row]),

/* The same with 16 registers, of which compilers would spill some: 12 sums, a word's weights (ymm12 and ymm13), a row's
 * word (ymm14), and its products. */
INLINE void sum_products(const int32_t *words, const int32_t *weights, const int32_t *stop, uintptr_t ahead, uintptr_t step, Ints *low, Ints *high) {
    __asm__(
        EACH_ROW(CLEAR_ROW, ) ".p2align 5\n1:\n" ONE_WORD(0) "add %[step], %[ahead]\n prefetcht1 (%[ahead])\n" ONE_WORD(1)
        "add $8, %[words]\n sub $-128, %[weights]\n"
        "lea 5*64(%[words]), %%rax\n test $63, %b[words]\n cmovz %%rax, %[words]\n cmp %[stop], %[weights]\n jb 1b\n"
        : EACH_ROW(SUMS_OF, ) [words] "+&r"(words), [weights] "+&r"(weights), [ahead] "+&r"(ahead)
        : [stop] "r"(stop), [step] "r"(step)
        : "memory", "cc", "rax", "xmm12", "xmm13", "xmm14", "xmm15"
    );
}
#endif

/* Multiplies one block of a tile by that of a panel, and adds the totals `before` unless they are NULL. */
INLINE void multiply_block(const int32_t *tile, const int32_t *panel, int64_t length, Totals before, Totals totals, uintptr_t ahead, uintptr_t step) {
    Ints sums[2][TILE_ROWS];
    sum_products(tile + LINE_WORDS, panel + PANEL, panel + PANEL + 2 * PANEL * parts_of(length, 4), ahead, step, sums[0], sums[1]);
#pragma GCC unroll 12
    for (int row = 0; row < TILE_ROWS; row++) {
        float scale;
        memcpy(&scale, tile + row, sizeof scale);
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const Floats products = to_floats(sums[half][row]) * load((const float *)panel + half * LANES);
            totals[row][half] = multiply_add(products, all(scale), before ? before[row][half] : all(0));
        }
    }
}
