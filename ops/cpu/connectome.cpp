// The library behind connectome_conv2d and connectome_pool.
#include "conv_backward.h"
#include "conv_forward.h"
#include "pool.h"
