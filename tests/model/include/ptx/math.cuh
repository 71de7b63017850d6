// csrc/ptx/math.cuh for a host compiler. Roots and quotients are a unit off, as on a GPU.
#pragma once

namespace dg::model {

DG_DEVICE float roughen(float x) {
  const u32 bits = ptx::bits_of(x);
  return __builtin_isnormal(x) ? ptx::float_of(bits ^ (bits >> 23 & 1)) : x;
}

}  // namespace dg::model

namespace dg::ptx {

#define DG_BUILT_IN(name, built_in) \
  DG_DEVICE float name(float x) { return __builtin_##built_in(x); }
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
#undef DG_BUILT_IN

DG_DEVICE float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
DG_DEVICE float sin_pi(float x) { return __builtin_sin(x * 3.141592653589793); }
DG_DEVICE float pow(float x, float y) { return __builtin_powf(x, y); }
DG_DEVICE float fmod(float x, float y) { return __builtin_fmodf(x, y); }
DG_DEVICE float multiply_add(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
DG_DEVICE double multiply_add(double x, double y, double z) { return __builtin_fma(x, y, z); }
DG_DEVICE double round(double x) { return __builtin_rint(x); }

DG_DEVICE float rough_exp2(float x) { return __builtin_exp2f(x); }
DG_DEVICE float rough_reciprocal(float x) { return 1 / x; }
DG_DEVICE float rough_sqrt(float x) { return model::roughen(__builtin_sqrtf(x)); }
DG_DEVICE float rough_quotient(float x, float y) { return model::roughen(x / y); }
DG_DEVICE float maximum(float x, float y) { return x != x || x > y ? x : y; }
DG_DEVICE float minimum(float x, float y) { return x != x || x < y ? x : y; }

}  // namespace dg::ptx
