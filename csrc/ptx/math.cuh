// The functions of fp32 that lambdas are built from. None calls a subroutine, as `/`, sqrtf and
// sinf may: with a call in the kernel, ptxas serialises the matrix instructions.
#pragma once

namespace dg::ptx {

#define DG_BUILT_IN(name, built_in) \
  DG_DEVICE float name(float x) { return built_in(x); }
DG_BUILT_IN(abs, fabsf)
DG_BUILT_IN(floor, floorf)
DG_BUILT_IN(ceil, ceilf)
DG_BUILT_IN(trunc, truncf)
DG_BUILT_IN(round, rintf)
DG_BUILT_IN(exp, expf)
DG_BUILT_IN(exp2, exp2f)
DG_BUILT_IN(expm1, expm1f)
DG_BUILT_IN(log, logf)
DG_BUILT_IN(log2, log2f)
DG_BUILT_IN(log10, log10f)
DG_BUILT_IN(log1p, log1pf)
DG_BUILT_IN(tanh, tanhf)
DG_BUILT_IN(atan, atanf)
DG_BUILT_IN(erf, erff)
DG_BUILT_IN(erfc, erfcf)
DG_BUILT_IN(rsqrt, rsqrtf)
DG_BUILT_IN(sin_pi, sinpif)
#undef DG_BUILT_IN

DG_DEVICE float pow(float x, float y) { return powf(x, y); }
DG_DEVICE float fmod(float x, float y) { return fmodf(x, y); }
DG_DEVICE float multiply_add(float x, float y, float z) { return fmaf(x, y, z); }
DG_DEVICE double multiply_add(double x, double y, double z) { return fma(x, y, z); }
DG_DEVICE double round(double x) { return rint(x); }

#define DG_UNARY(name, instruction)                  \
  DG_DEVICE float name(float x) {                    \
    float y;                                         \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));  \
    return y;                                        \
  }
#define DG_BINARY(name, instruction)                             \
  DG_DEVICE float name(float x, float y) {                       \
    float z;                                                     \
    asm(instruction " %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));  \
    return z;                                                    \
  }
// The rough ones are within 2 units in the last place. The first two flush subnormals to zero.
DG_UNARY(rough_exp2, "ex2.approx.ftz.f32")
DG_UNARY(rough_reciprocal, "rcp.approx.ftz.f32")
DG_UNARY(rough_sqrt, "sqrt.approx.f32")
DG_BINARY(rough_quotient, "div.full.f32")
// NaN if either is.
DG_BINARY(maximum, "max.NaN.f32")
DG_BINARY(minimum, "min.NaN.f32")
#undef DG_UNARY
#undef DG_BINARY

}  // namespace dg::ptx
