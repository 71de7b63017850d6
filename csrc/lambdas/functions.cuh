// The primitives of dist_gemm/epilogue/primitives.py, with torch's meaning. Integers wrap.
#pragma once

#include <arithmetic.cuh>
#include <ptx/math.cuh>

namespace dg::fn {

using ptx::abs, ptx::floor, ptx::ceil, ptx::trunc, ptx::round, ptx::exp, ptx::exp2, ptx::expm1;
using ptx::log, ptx::log2, ptx::log10, ptx::log1p, ptx::tanh, ptx::atan, ptx::erf, ptx::erfc;
using ptx::rsqrt, ptx::fmod, ptx::maximum, ptx::minimum;

// A 16-bit float is held as the fp32 of the same value.
template <class T> inline constexpr bool is_narrow = same_type<T, bf16> || same_type<T, f16>;
template <class T> inline constexpr bool is_float = is_narrow<T> || same_type<T, float>;

template <class To, class From> DG_DEVICE auto cast(From x) {
  if constexpr (is_narrow<To>) return to_float(round_to<To>(float(x)));
  else if constexpr (sizeof(To) < 4 && !same_type<To, bool>) return To(i64(x));
  else return To(x);
}

#define DG_ARITHMETIC(name, sign)                              \
  DG_DEVICE float name(float x, float y) { return x sign y; }  \
  template <class T> DG_DEVICE T name(T x, T y) { return T(u64(x) sign u64(y)); }
DG_ARITHMETIC(add, +)
DG_ARITHMETIC(sub, -)
DG_ARITHMETIC(mul, *)
#undef DG_ARITHMETIC

#define DG_OPERATOR(Result, name, sign) \
  template <class T> DG_DEVICE Result name(T x, T y) { return x sign y; }
DG_OPERATOR(bool, eq, ==)
DG_OPERATOR(bool, ne, !=)
DG_OPERATOR(bool, lt, <)
DG_OPERATOR(bool, le, <=)
DG_OPERATOR(bool, gt, >)
DG_OPERATOR(bool, ge, >=)
DG_OPERATOR(T, bitwise_and, &)
DG_OPERATOR(T, bitwise_or, |)
DG_OPERATOR(T, bitwise_xor, ^)
#undef DG_OPERATOR

DG_DEVICE float neg(float x) { return -x; }
DG_DEVICE bool bitwise_not(bool x) { return !x; }
template <class T> DG_DEVICE T neg(T x) { return T(0 - u64(x)); }
template <class T> DG_DEVICE T bitwise_not(T x) { return ~x; }
template <class T> DG_DEVICE T abs(T x) { return i64(x) < 0 ? neg(x) : x; }
template <class T> DG_DEVICE T maximum(T x, T y) { return x < y ? y : x; }
template <class T> DG_DEVICE T minimum(T x, T y) { return x < y ? x : y; }
template <class T> DG_DEVICE T where(bool condition, T x, T y) { return condition ? x : y; }

template <class T> DG_DEVICE T bitwise_left_shift(T x, T y) {
  return u64(y) < 8 * sizeof(T) ? T(u64(x) << y) : T(0);
}
template <class T> DG_DEVICE T bitwise_right_shift(T x, T y) {
  return T(i64(x) >> (u64(y) < 63 ? int(y) : 63));
}

// One step of Newton's method makes these exact wherever fp32 holds the result. It gives NaN at
// zeros and infinities, where the first guess is right.
DG_DEVICE float div(float x, float y) {
  const float guess = ptx::rough_quotient(x, y);
  const float better = guess + ptx::rough_quotient(ptx::multiply_add(-guess, y, x), y);
  return abs(better) > 0 && abs(better - guess) < abs(guess) ? better : guess;
}

DG_DEVICE float sqrt(float x) {
  const float guess = ptx::rough_sqrt(x), excess = ptx::multiply_add(-guess, guess, x);
  const float better = ptx::multiply_add(excess, 0.5f * ptx::rough_reciprocal(guess), guess);
  return better == better ? better : guess;
}

DG_DEVICE float sigmoid(float x) {
  constexpr float log2_e = 1.4426950408889634f;
  return ptx::rough_reciprocal(1.0f + ptx::rough_exp2(x * -log2_e));
}

// sin(x + pi * phase), with x / pi to 106 bits.
DG_DEVICE float shifted_sin(double x, double phase) {
  constexpr double high = 0.3183098861837907, low = -1.9678676675182486e-17;
  const double turns = ptx::round(ptx::multiply_add(x, high, phase));
  const double rest = ptx::multiply_add(x, low, ptx::multiply_add(x, high, phase - turns));
  const float sine = ptx::sin_pi(float(rest));
  return ptx::round(turns * 0.5) * 2 == turns ? sine : -sine;
}
DG_DEVICE float sin(float x) { return x == 0 ? x : shifted_sin(x, 0.0); }
DG_DEVICE float cos(float x) { return shifted_sin(x, 0.5); }

DG_DEVICE float pow(float x, float y) {
  if (y == 2) return x * x;
  if (y == 3) return x * x * x;
  return y == 0.5f ? sqrt(x) : ptx::pow(x, y);
}

template <class T> DG_DEVICE T pow(T x, T y) {
  if (i64(y) < 0 && abs(x) != 1) return 0;
  T result = 1;
  DG_NO_UNROLL
  for (u64 bits = u64(y); bits; bits >>= 1, x = mul(x, x)) {
    if (bits & 1) result = mul(result, x);
  }
  return result;
}

// Rounds towards zero, and gives 0 for a divisor of 0. A 64-bit `/` would call a subroutine.
template <class T> DG_DEVICE T trunc_divide(T x, T y) {
  u64 rest = abs(i64(x)), quotient = 0;
  const u64 divisor = abs(i64(y));
  if (divisor == 0) return 0;
  if ((rest | divisor) >> 32 == 0) {
    quotient = u32(rest) / u32(divisor);
  } else {
    DG_NO_UNROLL
    for (int bit = 63; bit >= 0; --bit) {
      if (rest >> bit < divisor) continue;
      rest -= divisor << bit;
      quotient |= u64(1) << bit;
    }
  }
  return T((i64(x) < 0) != (i64(y) < 0) ? 0 - quotient : quotient);
}
DG_DEVICE float trunc_divide(float x, float y) { return trunc(div(x, y)); }

template <class T> DG_DEVICE T fmod(T x, T y) {
  return y ? sub(x, mul(trunc_divide(x, y), y)) : T(0);
}

template <class T> DG_DEVICE bool signs_differ(T rest, T y) {
  return rest != 0 && lt(rest, T(0)) != lt(y, T(0));
}

template <class T> DG_DEVICE T remainder(T x, T y) {
  const T rest = fmod(x, y);
  return signs_differ(rest, y) ? add(rest, y) : rest;
}

template <class T> DG_DEVICE T floor_divide(T x, T y) {
  const T quotient = trunc_divide(x, y);
  return sub(quotient, T(y != 0 && signs_differ(sub(x, mul(quotient, y)), y)));
}

// As Python's: floor(x / y) would be wrong where the quotient rounds up to a whole number.
DG_DEVICE float floor_divide(float x, float y) {
  const float rest = fmod(x, y);
  const float quotient = div(y == 0 ? x : x - rest, y) - (y != 0 && signs_differ(rest, y));
  if (quotient == 0) return 0 * div(x, y);
  return floor(quotient) + (quotient - floor(quotient) > 0.5f);
}

}  // namespace dg::fn
