// What all generated kernels may call. Compile them with -std=c++17 -fmad=false.
#pragma once

#include "gelu.cuh"
#include "math.cuh"
#include "padding.cuh"
#include "random.cuh"
#include "thread_group.cuh"
#include "tf32.cuh"
#include "vector.cuh"
