/* The routines for AVX-VNNI. Assemblers from before 2021 do not know it, and then these are those for AVX2. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define AVX_VNNI
#endif
#include "by_channel.h"
#include "dense.h"

const Convolutions AVX_VNNI_CONVOLUTIONS = {packed_bytes, pack, convolve, by_channel};
