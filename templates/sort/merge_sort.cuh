#pragma once
#include "scatter/segment_sum.cuh"
