/* The routines for AVX-512 with VNNI. */
#define WIDE
#include "by_channel.h"
#include "dense.h"

const Convolutions AVX512_CONVOLUTIONS = {packed_bytes, pack, convolve, by_channel};
