// The library behind the small layers around the operation: ThinConv2d and NormActPool.
#include "norm_pool.h"
#include "thin_conv.h"
