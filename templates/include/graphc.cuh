// What all generated kernels may call. Compile them with -std=c++17 -fmad=false.
#pragma once

#include "gelu.cuh"
#include "math.cuh"
#include "random.cuh"
#include "team.cuh"
#include "tf32.cuh"
#include "tiles.cuh"
#include "vector.cuh"
