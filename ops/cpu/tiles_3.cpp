// The unrolled code of filters 3 wide. It takes most of a build, so each width compiles apart.
#include "backward_tile.h"
#include "forward_tile.h"

DEFINE_TILES(3, 1)
DEFINE_TILES(3, 2)
