// Compiled once for each instruction set, with LOOPS_NAME and LANES set by the build.
#include "attention_loop.h"
#include "choice_loop.h"
#include "delta_rule_loop.h"
#include "layer_loops.h"
#include "logit_loop.h"
#include "matmul_loop.h"

extern const VectorLoops LOOPS_NAME;
const VectorLoops LOOPS_NAME = {
    choose, sum_rows, differentiate_rows,                       // the heads
    tile_rows, attention_words, arrange_keys, attend,           // attention
    matmul_words, make_panels, multiply_block, transpose_rows,  // matmuls
    recur, normalise, rotate, activate,                         // the rest of a layer
};
