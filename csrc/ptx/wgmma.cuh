// Hopper's warp-group matrix instruction. All 128 threads call each function together.
#pragma once

namespace dg::ptx {

DG_DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DG_DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DG_DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across this point.
template <int Size> DG_DEVICE void pin(float (&d)[Size]) {
  DG_UNROLL
  for (int i = 0; i < Size; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <class T> struct MmaTypes { static constexpr char text[] = ".f32.f16.f16"; };
template <> struct MmaTypes<bf16> { static constexpr char text[] = ".f32.bf16.bf16"; };

template <class A, class B> struct Fp8Types {
  static constexpr char a4 = same_type<A, e4m3>, b4 = same_type<B, e4m3>;
  static constexpr char text[] = {'.', 'e', '5' - a4, 'm', '2' + a4,
                                  '.', 'e', '5' - b4, 'm', '2' + b4, 0};
};

// asm takes no variable operand list, so each width's list extends the one before.
#define DG_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define DG_D8(i) DG_D4(i), DG_D4(i + 4)
#define DG_OPERANDS_8 DG_D4(0)
#define DG_OPERANDS_16 DG_D8(0)
#define DG_OPERANDS_32 DG_OPERANDS_16, DG_D8(8)
#define DG_OPERANDS_48 DG_OPERANDS_32, DG_D8(16)
#define DG_OPERANDS_64 DG_OPERANDS_48, DG_D8(24)
#define DG_OPERANDS_80 DG_OPERANDS_64, DG_D8(32)
#define DG_OPERANDS_96 DG_OPERANDS_80, DG_D8(40)
#define DG_OPERANDS_112 DG_OPERANDS_96, DG_D8(48)
#define DG_OPERANDS_128 DG_OPERANDS_112, DG_D8(56)
#define DG_OPERANDS_144 DG_OPERANDS_128, DG_D8(64)
#define DG_OPERANDS_160 DG_OPERANDS_144, DG_D8(72)
#define DG_OPERANDS_176 DG_OPERANDS_160, DG_D8(80)
#define DG_OPERANDS_192 DG_OPERANDS_176, DG_D8(88)
#define DG_OPERANDS_208 DG_OPERANDS_192, DG_D8(96)
#define DG_OPERANDS_224 DG_OPERANDS_208, DG_D8(104)
#define DG_OPERANDS_240 DG_OPERANDS_224, DG_D8(112)
#define DG_OPERANDS_256 DG_OPERANDS_240, DG_D8(120)
#define DG_OPERANDS_56 DG_OPERANDS_48, DG_D4(24)
#define DG_OPERANDS_72 DG_OPERANDS_64, DG_D4(32)
#define DG_OPERANDS_88 DG_OPERANDS_80, DG_D4(40)
#define DG_OPERANDS_104 DG_OPERANDS_96, DG_D4(48)
#define DG_OPERANDS_120 DG_OPERANDS_112, DG_D4(56)
#define DG_OPERANDS_136 DG_OPERANDS_128, DG_D4(64)
#define DG_OPERANDS_152 DG_OPERANDS_144, DG_D4(72)
#define DG_OPERANDS_168 DG_OPERANDS_160, DG_D4(80)
#define DG_OPERANDS_184 DG_OPERANDS_176, DG_D4(88)
#define DG_OPERANDS_200 DG_OPERANDS_192, DG_D4(96)
#define DG_OPERANDS_216 DG_OPERANDS_208, DG_D4(104)
#define DG_OPERANDS_232 DG_OPERANDS_224, DG_D4(112)
#define DG_OPERANDS_248 DG_OPERANDS_240, DG_D4(120)
#define DG_NAMES_8 "%0, %1, %2, %3"
#define DG_NAMES_16 DG_NAMES_8 ", %4, %5, %6, %7"
#define DG_NAMES_32 DG_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DG_NAMES_48 DG_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define DG_NAMES_64 DG_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define DG_NAMES_80 DG_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define DG_NAMES_96 DG_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define DG_NAMES_112 DG_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define DG_NAMES_128 DG_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define DG_NAMES_144 DG_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define DG_NAMES_160 DG_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define DG_NAMES_176 DG_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define DG_NAMES_192 DG_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define DG_NAMES_208 DG_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define DG_NAMES_224 DG_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define DG_NAMES_240 DG_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define DG_NAMES_256 DG_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define DG_NAMES_56 DG_NAMES_48 ", %24, %25, %26, %27"
#define DG_NAMES_72 DG_NAMES_64 ", %32, %33, %34, %35"
#define DG_NAMES_88 DG_NAMES_80 ", %40, %41, %42, %43"
#define DG_NAMES_104 DG_NAMES_96 ", %48, %49, %50, %51"
#define DG_NAMES_120 DG_NAMES_112 ", %56, %57, %58, %59"
#define DG_NAMES_136 DG_NAMES_128 ", %64, %65, %66, %67"
#define DG_NAMES_152 DG_NAMES_144 ", %72, %73, %74, %75"
#define DG_NAMES_168 DG_NAMES_160 ", %80, %81, %82, %83"
#define DG_NAMES_184 DG_NAMES_176 ", %88, %89, %90, %91"
#define DG_NAMES_200 DG_NAMES_192 ", %96, %97, %98, %99"
#define DG_NAMES_216 DG_NAMES_208 ", %104, %105, %106, %107"
#define DG_NAMES_232 DG_NAMES_224 ", %112, %113, %114, %115"
#define DG_NAMES_248 DG_NAMES_240 ", %120, %121, %122, %123"

// d = a * b, or d += a * b, for a 64 x 16 and a 16 x N matrix in shared memory, given by their
// descriptors. An operand is transposed when K is not its contiguous dimension. In FP8 they
// are 64 x 32 and 32 x N, and never transposed.
#define DG_MMA(N, A, B, ADD, TYPES, TRANSPOSE_A, TRANSPOSE_B)                                \
  template <class T, bool TransposeA, bool TransposeB>                                       \
  DG_DEVICE void mma(float (&d)[N / 2], u64 a, u64 b, bool add) {                            \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #ADD ", 0;"                              \
                 " wgmma.mma_async.sync.aligned.m64n" #N "k16%" #TYPES " {" DG_NAMES_##N "}," \
                 " %" #A ", %" #B ", p, 1, 1, %" #TRANSPOSE_A ", %" #TRANSPOSE_B "; }"       \
                 : DG_OPERANDS_##N                                                           \
                 : "l"(a), "l"(b), "r"(u32(add)), "C"(MmaTypes<T>::text),                    \
                   "n"(int(TransposeA)), "n"(int(TransposeB)));                              \
  }                                                                                          \
  template <class TypeA, class TypeB>                                                        \
  DG_DEVICE void mma_fp8(float (&d)[N / 2], u64 a, u64 b, bool add) {                        \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #ADD ", 0;"                              \
                 " wgmma.mma_async.sync.aligned.m64n" #N "k32.f32%" #TYPES                   \
                 " {" DG_NAMES_##N "}, %" #A ", %" #B ", p, 1, 1; }"                         \
                 : DG_OPERANDS_##N                                                           \
                 : "l"(a), "l"(b), "r"(u32(add)), "C"(Fp8Types<TypeA, TypeB>::text));        \
  }
DG_MMA(8, 4, 5, 6, 7, 8, 9)
DG_MMA(16, 8, 9, 10, 11, 12, 13)
DG_MMA(32, 16, 17, 18, 19, 20, 21)
DG_MMA(48, 24, 25, 26, 27, 28, 29)
DG_MMA(56, 28, 29, 30, 31, 32, 33)
DG_MMA(64, 32, 33, 34, 35, 36, 37)
DG_MMA(72, 36, 37, 38, 39, 40, 41)
DG_MMA(80, 40, 41, 42, 43, 44, 45)
DG_MMA(88, 44, 45, 46, 47, 48, 49)
DG_MMA(96, 48, 49, 50, 51, 52, 53)
DG_MMA(104, 52, 53, 54, 55, 56, 57)
DG_MMA(112, 56, 57, 58, 59, 60, 61)
DG_MMA(120, 60, 61, 62, 63, 64, 65)
DG_MMA(128, 64, 65, 66, 67, 68, 69)
DG_MMA(136, 68, 69, 70, 71, 72, 73)
DG_MMA(144, 72, 73, 74, 75, 76, 77)
DG_MMA(152, 76, 77, 78, 79, 80, 81)
DG_MMA(160, 80, 81, 82, 83, 84, 85)
DG_MMA(168, 84, 85, 86, 87, 88, 89)
DG_MMA(176, 88, 89, 90, 91, 92, 93)
DG_MMA(184, 92, 93, 94, 95, 96, 97)
DG_MMA(192, 96, 97, 98, 99, 100, 101)
DG_MMA(200, 100, 101, 102, 103, 104, 105)
DG_MMA(208, 104, 105, 106, 107, 108, 109)
DG_MMA(216, 108, 109, 110, 111, 112, 113)
DG_MMA(224, 112, 113, 114, 115, 116, 117)
DG_MMA(232, 116, 117, 118, 119, 120, 121)
DG_MMA(240, 120, 121, 122, 123, 124, 125)
DG_MMA(248, 124, 125, 126, 127, 128, 129)
DG_MMA(256, 128, 129, 130, 131, 132, 133)
#undef DG_MMA

}  // namespace dg::ptx
