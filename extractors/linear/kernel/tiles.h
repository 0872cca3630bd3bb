/* The inner loops, one for each instruction set. */
#pragma once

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

/* Four 8-bit products are summed in 16 bits before they are widened. See `Excess` for why that cannot overflow. */
#define BYTES(weights_a, weights_b, sum) \
    "vpmaddubsw %%ymm" #weights_a ", %%ymm12, %%ymm14\n" \
    "vpmaddubsw %%ymm" #weights_b ", %%ymm13, %%ymm15\n" \
    "vpaddw %%ymm14, %%ymm15, %%ymm14\n" \
    "vpmaddwd (%[ones]), %%ymm14, %%ymm14\n" \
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

static const int16_t ONES[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

#define AVX2_TILE(name, PRODUCT) \
    AVX2 static void name(const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums) { \
        for (int output = 0; output < PANEL_OUTPUTS; output += 16) \
            for (int token = 0; token < rows; token += TURN_TOKENS) { \
                const uint32_t *x = tokens->words[token], *w = &weights->words[0][output]; \
                const uint32_t *stop = x + words; \
                __asm__ volatile( \
                    EACH_SUM(CLEAR) ".p2align 6\n1:\n" TWO_WORDS(PRODUCT, 0) TWO_WORDS(PRODUCT, 2) \
                    "add $16, %[x]\n add $512, %[w]\n" \
                    "prefetcht0 (%[ahead])\n add %[step], %[ahead]\n cmp %[stop], %[x]\n jne 1b\n" EACH_SUM(STORE) \
                    : [x] "+&r"(x), [w] "+&r"(w), [ahead] "+&r"(ahead.address) \
                    : [stop] "r"(stop), [step] "r"(ahead.step), [sums] "r"(&sums[token][output]), [ones] "r"(ONES), \
                      [stride] "i"(sizeof tokens->words[0]) \
                    : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                      "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15"); \
            } \
        _mm256_zeroupper(); \
    }

AVX2_TILE(winograd_tile, WINOGRAD)
AVX2_TILE(int8_tile, BYTES)

/* With VNNI one instruction multiplies and adds, so the plain inner product is the faster. The loops over tokens
 * are unrolled so that the sums stay in registers. */

__attribute__((target("avx512f,avx512vnni"))) static void avx512_vnni_tile(
    const TokenBlock *tokens, const WeightBlock *weights, int words, int rows, Ahead ahead, Sums sums
) {
    (void)rows;
    __m512i low[TILE_TOKENS], high[TILE_TOKENS];
#pragma GCC unroll 8
    for (int token = 0; token < TILE_TOKENS; token++) low[token] = high[token] = _mm512_setzero_si512();
    int word = 0;
    do {
        /* A whole block has as many words as it has turns in the AVX2 loops. */
        __builtin_prefetch((const void *)(ahead.address + (uintptr_t)word * ahead.step));
        __m512i low_weights = _mm512_loadu_si512(&weights->words[word][0]);
        __m512i high_weights = _mm512_loadu_si512(&weights->words[word][16]);
#pragma GCC unroll 8
        for (int token = 0; token < TILE_TOKENS; token++) {
            __m512i x = _mm512_set1_epi32((int)tokens->words[token][word]);
            __asm__("vpdpwssd %2, %1, %0" : "+v"(low[token]) : "v"(x), "v"(low_weights));
            __asm__("vpdpwssd %2, %1, %0" : "+v"(high[token]) : "v"(x), "v"(high_weights));
        }
    } while (++word < words);
#pragma GCC unroll 8
    for (int token = 0; token < TILE_TOKENS; token++) {
        _mm512_storeu_si512(&sums[token][0], low[token]);
        _mm512_storeu_si512(&sums[token][16], high[token]);
    }
}

/* Assemblers from before 2021 do not know AVX-VNNI. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define HAS_AVX_VNNI_TILE
#define AVX_VNNI(weights_a, weights_b, sum) \
    "%{vex%} vpdpwssd %%ymm" #weights_a ", %%ymm12, %%ymm" #sum "\n" \
    "%{vex%} vpdpwssd %%ymm" #weights_b ", %%ymm13, %%ymm" #sum "\n"
AVX2_TILE(avx_vnni_tile, AVX_VNNI)
#endif
