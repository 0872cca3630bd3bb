/* The layers and attention once more, on vectors of 16 floats. */
#define WIDE
#include "linear.h"
#include "picture_attention.h"
#include "rounded_attention.h"

const Routines WIDE_ROUTINES = {apply_layer, attend_pictures, round_keys, attend_rounded};
