/* The layers and the pictures' attention once more, on vectors of 16 floats. */
#define WIDE
#include "linear.h"
#include "picture_attention.h"

const Routines WIDE_ROUTINES = {apply_layer, attend_pictures};
