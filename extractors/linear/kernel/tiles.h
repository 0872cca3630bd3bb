/* The inner loops, one for each instruction set. */
#pragma once

#include <string.h>

#include "layout.h"

/* The AVX2 loops take 4 tokens by 16 outputs, and need all 16 registers: 8 sums (ymm0-7), the weights of two words
 * A and B (ymm8-9 and ymm10-11), a token's words A and B (ymm12 and ymm13), and 2 temporaries. They are assembly
 * because compilers spill registers here, which costs a third of the speed. */

/* Winograd's inner product: (xA + wB)(xB + wA) is xA wA + xB wB, plus a term of the token alone and one of the
 * weights alone. It needs half of the multiplications, and so keeps four vector pipes busy instead of two. */
#define WINOGRAD(weights_a, weights_b, sum) \
    "vpaddw %%ymm" #weights_b ", %%ymm12, %%ymm14\n" \
    "vpaddw %%ymm" #weights_a ", %%ymm13, %%ymm15\n" \
    "vpmaddwd %%ymm14, %%ymm15, %%ymm14\n" \
    "vpaddd %%ymm14, %%ymm" #sum ", %%ymm" #sum "\n"

#define ONE_TOKEN(PRODUCT, word, token, low_sum, high_sum) \
    "vpbroadcastd 4*" #word "+" #token "*%c[stride](%[x]), %%ymm12\n" \
    "vpbroadcastd 4*" #word "+4+" #token "*%c[stride](%[x]), %%ymm13\n" \
    PRODUCT(8, 10, low_sum) PRODUCT(9, 11, high_sum)

#define TWO_WORDS(PRODUCT, word) \
    "vmovdqu 128*" #word "(%[w]), %%ymm8\n" \
    "vmovdqu 128*" #word "+32(%[w]), %%ymm9\n" \
    "vmovdqu 128*" #word "+128(%[w]), %%ymm10\n" \
    "vmovdqu 128*" #word "+160(%[w]), %%ymm11\n" \
    ONE_TOKEN(PRODUCT, word, 0, 0, 1) ONE_TOKEN(PRODUCT, word, 1, 2, 3) \
    ONE_TOKEN(PRODUCT, word, 2, 4, 5) ONE_TOKEN(PRODUCT, word, 3, 6, 7)

#define CLEAR(sum) "vpxor %%ymm" #sum ", %%ymm" #sum ", %%ymm" #sum "\n"
#define STORE(sum) "vmovdqu %%ymm" #sum ", (" #sum ">>1)*128+(" #sum "&1)*32(%[sums])\n"
#define EACH_SUM(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)

_Static_assert(PANEL_OUTPUTS * sizeof(uint32_t) == 128, "the assembly has the size of a panel's row in it");

#define ALL_REGISTERS \
    "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", \
    "xmm12", "xmm13", "xmm14", "xmm15"

#define AVX2_TILE(name, PRODUCT) \
    SIMD static void name(const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums) { \
        for (int output = 0; output < PANEL_OUTPUTS; output += 16) \
            for (int token = 0; token < rows; token += TURN_TOKENS) { \
                const uint32_t *x = tokens->words[token], *w = &weights->words[0][output]; \
                const uint32_t *stop = x + words; \
                __asm__ volatile( \
                    EACH_SUM(CLEAR) ".p2align 6\n1:\n" TWO_WORDS(PRODUCT, 0) TWO_WORDS(PRODUCT, 2) \
                    "add $16, %[x]\n add $512, %[w]\n" \
                    "prefetcht0 (%[ahead])\n add %[step], %[ahead]\n cmp %[stop], %[x]\n jne 1b\n" EACH_SUM(STORE) \
                    : [x] "+&r"(x), [w] "+&r"(w), [ahead] "+&r"(ahead.address) \
                    : [stop] "r"(stop), [step] "r"(ahead.step), [sums] "r"(&sums[token][output]), \
                      [stride] "i"(sizeof tokens->words[0]) \
                    : ALL_REGISTERS); \
            } \
        _mm256_zeroupper(); \
    }

AVX2_TILE(winograd_tile, WINOGRAD)

/* The loop for narrow int8 weights takes 2 tokens by all 32 outputs, and a group of words in each turn: see the note
 * [Narrow weights]. It has 8 sums of 16 bits (ymm0-7), a word's weights (ymm8-11), the tokens' words (ymm12-13), and 2
 * temporaries. The sums of 32 bits are in memory. */
#define BYTES_OF(weights, first_sum, second_sum, first_start, second_start) \
    "vpmaddubsw %%ymm12, %%ymm" #weights ", %%ymm14\n" \
    "vpmaddubsw %%ymm13, %%ymm" #weights ", %%ymm15\n" \
    "vpaddw %%ymm14, %%ymm" #first_start ", %%ymm" #first_sum "\n" \
    "vpaddw %%ymm15, %%ymm" #second_start ", %%ymm" #second_sum "\n"
#define LOAD_WORD(word) \
    "vpbroadcastd 4*" #word "(%[x]), %%ymm12\n vpbroadcastd 4*" #word "+%c[stride](%[x]), %%ymm13\n" \
    "vmovdqu 128*" #word "(%[w]), %%ymm8\n vmovdqu 128*" #word "+32(%[w]), %%ymm9\n" \
    "vmovdqu 128*" #word "+64(%[w]), %%ymm10\n vmovdqu 128*" #word "+96(%[w]), %%ymm11\n"
#define FIRST_WORD \
    "vpbroadcastd (%[terms]), %%ymm3\n vpbroadcastd %c[terms_stride](%[terms]), %%ymm7\n" \
    LOAD_WORD(0) BYTES_OF(8, 0, 4, 3, 7) BYTES_OF(9, 1, 5, 3, 7) BYTES_OF(10, 2, 6, 3, 7) BYTES_OF(11, 3, 7, 3, 7)
#define NEXT_WORD(word) \
    LOAD_WORD(word) BYTES_OF(8, 0, 4, 0, 4) BYTES_OF(9, 1, 5, 1, 5) BYTES_OF(10, 2, 6, 2, 6) BYTES_OF(11, 3, 7, 3, 7)
#define WIDEN(sum) \
    "vpmaddwd (%[ones]), %%ymm" #sum ", %%ymm14\n vpaddd 32*" #sum "(%[sums]), %%ymm14, %%ymm14\n" \
    "vmovdqu %%ymm14, 32*" #sum "(%[sums])\n"

SIMD static void narrow_int8_tile(const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums) {
    const __m256i ones = _mm256_set1_epi16(1);
    for (int token = 0; token < rows; token += 2) {
        const uint32_t *x = tokens->words[token], *terms = tokens->group_terms[token], *w = weights->words[0];
        const uint32_t *stop = x + words;
        for (int at = 0; at < 2 * PANEL_OUTPUTS; at += 8) _mm256_storeu_ps((float *)sums + token * PANEL_OUTPUTS + at, all(0));
        __asm__ volatile(
            ".p2align 6\n1:\n" FIRST_WORD NEXT_WORD(1) NEXT_WORD(2) NEXT_WORD(3)
            "prefetcht0 (%[ahead])\n add %[step], %[ahead]\n"
            NEXT_WORD(4) NEXT_WORD(5) NEXT_WORD(6) NEXT_WORD(7) EACH_SUM(WIDEN)
            "add $32, %[x]\n add $4, %[terms]\n add $1024, %[w]\n"
            "prefetcht0 (%[ahead])\n add %[step], %[ahead]\n cmp %[stop], %[x]\n jne 1b\n"
            : [x] "+&r"(x), [terms] "+&r"(terms), [w] "+&r"(w), [ahead] "+&r"(ahead.address)
            : [stop] "r"(stop), [step] "r"(ahead.step), [sums] "r"(sums[token]), [ones] "r"(&ones),
              [stride] "i"(sizeof tokens->words[0]), [terms_stride] "i"(sizeof tokens->group_terms[0])
            : ALL_REGISTERS
        );
    }
    _mm256_zeroupper();
}

/* For weights of all 8 bits. This is slower than int16, and serves to get the results of VNNI without it. */
SIMD static void int8_tile(const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums) {
    (void)ahead;
    for (int token = 0; token < rows; token += 2) {
        __v8su totals[2][PANEL_OUTPUTS / 8] = {0};
        for (int word = 0; word < words; word++)
#pragma GCC unroll 4
            for (int part = 0; part < PANEL_OUTPUTS / 8; part++) {
                const __v16hu w = (__v16hu)load_words(&weights->words[word][8 * part]);
#pragma GCC unroll 2
                for (int row = 0; row < 2; row++) {
                    const __v16hi x = (__v16hi)_mm256_set1_epi32((int)tokens->words[token + row][word]);
                    totals[row][part] += (__v8su)_mm256_madd_epi16((Bits)(w & 255), (Bits)((__v16hi)((__v16hu)x << 8) >> 8)) +
                                         (__v8su)_mm256_madd_epi16((Bits)(w >> 8), (Bits)(x >> 8));
                }
            }
        memcpy(&sums[token], totals, sizeof totals);
    }
}

/* With VNNI one instruction multiplies and adds. The AVX-512 loops take a whole tile, two words A and B at a time, and
 * are unrolled so that the sums stay in registers. */
#define AVX512_TILE(name, START, PRODUCT) \
    __attribute__((target("avx512f,avx512bw,avx512vnni"))) static void name( \
        const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums \
    ) { \
        (void)rows; \
        __m512i low[TILE_TOKENS], high[TILE_TOKENS]; \
        _Pragma("GCC unroll 8") for (int token = 0; token < TILE_TOKENS; token++) low[token] = START(0), high[token] = START(16); \
        int word = 0; \
        do { \
            /* A whole block has as many words as it has turns in the AVX2 loops. */ \
            __builtin_prefetch((const void *)(ahead.address + (uintptr_t)word * ahead.step)); \
            __builtin_prefetch((const void *)(ahead.address + (uintptr_t)(word + 1) * ahead.step)); \
            const uint32_t *a = weights->words[word], *b = weights->words[word + 1]; \
            const __m512i low_a = _mm512_loadu_si512(a), high_a = _mm512_loadu_si512(a + 16); \
            const __m512i low_b = _mm512_loadu_si512(b), high_b = _mm512_loadu_si512(b + 16); \
            _Pragma("GCC unroll 8") for (int token = 0; token < TILE_TOKENS; token++) { \
                const __m512i x_a = _mm512_set1_epi32((int)tokens->words[token][word]); \
                const __m512i x_b = _mm512_set1_epi32((int)tokens->words[token][word + 1]); \
                PRODUCT(low_a, low_b, low[token]) PRODUCT(high_a, high_b, high[token]) \
            } \
        } while ((word += 2) < words); \
        _Pragma("GCC unroll 8") for (int token = 0; token < TILE_TOKENS; token++) { \
            _mm512_storeu_si512(&sums[token][0], low[token]); \
            _mm512_storeu_si512(&sums[token][16], high[token]); \
        } \
    }

/* Of bytes, the first factor is the unsigned one. */
#define DOT(instruction, first, second, sum) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second));
#define AVX512_SHORTS(w_a, w_b, sum) DOT("vpdpwssd", x_a, w_a, sum) DOT("vpdpwssd", x_b, w_b, sum)
#define AVX512_BYTES(w_a, w_b, sum) DOT("vpdpbusd", w_a, x_a, sum) DOT("vpdpbusd", w_b, x_b, sum)
#define AT_ZERO(column) _mm512_setzero_si512()
/* Winograd's product gains where a core can add on pipes that cannot multiply. All four pipes are busiest if some tokens
 * do without it. Their sums start at its terms, which are then taken off all alike. */
enum { WINOGRAD_TOKENS = 5 };
#define AT_TERMS(column) \
    (token < WINOGRAD_TOKENS ? AT_ZERO(column) \
                             : _mm512_add_epi32(_mm512_loadu_si512(&weights->terms[column]), _mm512_set1_epi32((int)tokens->terms[token])))
#define AVX512_WINOGRAD(w_a, w_b, sum) \
    if (token < WINOGRAD_TOKENS) { DOT("vpdpwssd", _mm512_add_epi16(x_a, w_b), _mm512_add_epi16(x_b, w_a), sum) } \
    else { AVX512_SHORTS(w_a, w_b, sum) }

AVX512_TILE(avx512_vnni_tile, AT_ZERO, AVX512_SHORTS)
AVX512_TILE(avx512_winograd_tile, AT_TERMS, AVX512_WINOGRAD)
AVX512_TILE(avx512_int8_tile, AT_ZERO, AVX512_BYTES)

/* Assemblers from before 2021 do not know AVX-VNNI. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define HAS_AVX_VNNI_TILES
#define AVX_VNNI(instruction, weights_a, weights_b, sum) \
    "%{vex%} " instruction " %%ymm12, %%ymm" #weights_a ", %%ymm" #sum "\n" \
    "%{vex%} " instruction " %%ymm13, %%ymm" #weights_b ", %%ymm" #sum "\n"
#define AVX_VNNI_SHORTS(weights_a, weights_b, sum) AVX_VNNI("vpdpwssd", weights_a, weights_b, sum)
#define AVX_VNNI_BYTES(weights_a, weights_b, sum) AVX_VNNI("vpdpbusd", weights_a, weights_b, sum)
AVX2_TILE(avx_vnni_tile, AVX_VNNI_SHORTS)
AVX2_TILE(avx_vnni_int8_tile, AVX_VNNI_BYTES)
#endif
