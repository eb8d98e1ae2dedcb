// The functions of C's library that math.cuh calls, declared as GC_LIBM. <cmath> takes longer to
// compile than most kernels.
#pragma once

#define GC_UNARY(name) GC_LIBM float name##f(float); GC_LIBM double name(double);
#define GC_BINARY(name) GC_LIBM float name##f(float, float); GC_LIBM double name(double, double);

GC_UNARY(acos) GC_UNARY(acosh) GC_UNARY(asin) GC_UNARY(asinh) GC_UNARY(atan) GC_UNARY(atanh) GC_UNARY(ceil)
GC_UNARY(cos) GC_UNARY(cosh) GC_UNARY(erf) GC_UNARY(exp) GC_UNARY(exp2) GC_UNARY(expm1) GC_UNARY(fabs) GC_UNARY(floor)
GC_UNARY(log) GC_UNARY(log10) GC_UNARY(log1p) GC_UNARY(log2) GC_UNARY(rint) GC_UNARY(sin) GC_UNARY(sinh)
GC_UNARY(sqrt) GC_UNARY(tan) GC_UNARY(tanh) GC_UNARY(trunc) GC_UNARY(lgamma)
GC_BINARY(atan2) GC_BINARY(copysign) GC_BINARY(fmod) GC_BINARY(hypot) GC_BINARY(nextafter) GC_BINARY(pow)
GC_LIBM float fmaf(float, float, float);
GC_LIBM double fma(double, double, double);

#undef GC_UNARY
#undef GC_BINARY
