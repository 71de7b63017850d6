// Conversions between fp32 and the 16-bit formats.
#include <ptx/ptx.cuh>

namespace dg {

u16 model::round_to_bf16(float value) {
  if (value != value) return 0x7fff;
  const u32 bits = ptx::bits_of(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

u16 model::round_to_f16(float value) {
  return value != value ? 0x7fff : __builtin_bit_cast(u16, _Float16(value));
}

float ptx::widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }

}  // namespace dg
