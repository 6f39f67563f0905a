// Compiled once for each instruction set, with LOOPS_NAME and LANES set by the build.
#include "attention_loop.h"
#include "choice_loop.h"
#include "layer_loops.h"

extern const VectorLoops LOOPS_NAME;
const VectorLoops LOOPS_NAME = {tile_rows, choose, attend, normalise, rotate, activate};
