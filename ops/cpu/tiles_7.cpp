// The unrolled code of filters 7 wide. It takes most of a build, so each width compiles apart.
#include "backward_tile.h"
#include "forward_tile.h"

DEFINE_TILES(7, 1)
DEFINE_TILES(7, 2)
