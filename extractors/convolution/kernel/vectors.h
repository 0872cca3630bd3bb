/* The operations that differ between instruction sets, beyond those of the linear layers' lanes.h. */
#pragma once

#include "shape.h"

#define INLINE SIMD static inline __attribute__((always_inline))
/* Left to itself, a compiler fuses these in some rows only, and a row's bits would depend on its place in a batch. */
#define multiply_add INTRINSIC(fmadd_ps)

#ifdef WIDE
#define FIRST_LANES(count) ((__mmask16)(count > 0 ? (1u << count) - 1 : 0))
#define LOAD_MASKED(from, count) _mm512_maskz_loadu_ps(FIRST_LANES(count), from)
#define STORE_MASKED(to, count, values) _mm512_mask_storeu_ps(to, FIRST_LANES(count), values)
#else
#define FIRST_LANES(count) ((Bits)((Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count))
#define LOAD_MASKED(from, count) _mm256_maskload_ps(from, FIRST_LANES(count))
#define STORE_MASKED(to, count, values) _mm256_maskstore_ps(to, FIRST_LANES(count), values)
#endif

/* These two touch only the first `count` lanes, which may be more than there are, or none. The others load as 0. */
INLINE Floats load_some(const float *from, int64_t count) { return count >= LANES ? load(from) : LOAD_MASKED(from, count); }

INLINE void store_some(float *to, int64_t count, Floats values) {
    if (count >= LANES)
        store(to, values);
    else if (count > 0)
        STORE_MASKED(to, count, values);
}

/* Rounds two vectors to int16. */
INLINE void store_shorts(int32_t *to, Floats low, Floats high) {
#ifdef WIDE
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtepi32_epi16((Bits)nearest_ints(low)));
    _mm256_storeu_si256((__m256i *)to + 1, _mm512_cvtepi32_epi16((Bits)nearest_ints(high)));
#else
    Bits shorts = _mm256_packs_epi32((Bits)nearest_ints(low), (Bits)nearest_ints(high));
    _mm256_storeu_si256((__m256i *)to, _mm256_permute4x64_epi64(shorts, 0xD8));
#endif
}

/* SiLU to 4e-6, in half the time of `activate`'s, since in a thin layer it costs more than the products. Adding WHOLE
 * rounds a power of two, and leaves the bits of its exponent lowest. */
INLINE Floats quick_silu(Floats x) {
    const float WHOLE = 0x1.8p23f + 127;
    const Floats power = lesser_of(greater_of(x * -1.44269504f, all(-100)), all(100)), rounded = power + WHOLE, rest = power - (rounded - WHOLE);
    Floats series = multiply_add(rest, all(0.009560520f), all(0.055917123f));
    series = multiply_add(rest, multiply_add(rest, multiply_add(rest, series, all(0.240249817f)), all(0.693121958f)), all(0.999999190f));
    return x / multiply_add(series, (Floats)((Words)rounded << 23), all(1));
}

SIMD __attribute__((noinline)) static Floats activate_by_call(Floats values, Activation activation) { return activate(values, activation); }

/* Finishes the outputs at an offset in the pass's output, of which `count` are left in their pixel or group. */
INLINE void write_outputs(const Pass *pass, int64_t offset, int64_t count, Activation activation, Floats values) {
    if (pass->residual) values += load_some(pass->residual + offset, count);
    if (activation == SILU)
        values = quick_silu(values);
    else if (activation == RELU)
        values = activate(values, RELU);
    else if (activation != NO_ACTIVATION)
        values = activate_by_call(values, activation);
    store_some(pass->out + offset, count, values);
}

/* Runs a statement in which `activation` is the pass's, as a constant in the usual cases. */
#define WITH_ACTIVATION(pass, statement) \
    switch ((pass)->activation) { \
        case NO_ACTIVATION: { const Activation activation = NO_ACTIVATION; statement; break; } \
        case RELU: { const Activation activation = RELU; statement; break; } \
        case SILU: { const Activation activation = SILU; statement; break; } \
        default: { const Activation activation = (pass)->activation; statement; } \
    }
