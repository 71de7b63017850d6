// What the lambdas that dist_gemm/epilogue/emit.py writes are made of.
//
// A lambda is a struct of its captures, with a rough count of its `instructions` for one value, and
//
//   float operator()(float value, const Place&, bool sound = true) const;
//
// One that stores gives back its value, and stores NaN unless `sound`. The others may be called
// for any place, inside the product or not.
#pragma once

#include <lambdas/functions.cuh>
#include <tile.cuh>

namespace dg {

DG_DEVICE float not_a_number() { return ptx::float_of(0x7fffffff); }

struct Place {
  int row, col;              // in the whole product, with all batches' rows end to end
  int local_row, local_col;  // in this rank's shard
};

struct NoLambda {
  static constexpr int instructions = 0;
  u64 unused;

  DG_DEVICE float operator()(float value, const Place&, bool = true) const { return value; }
};

// A negative index counts from the end. Outside the tensor, a load gives 0 and a store is dropped.
template <class T, int Dims> struct Captured {
  T* data;
  i64 size[Dims], stride[Dims];

  template <class... Index> DG_DEVICE auto load(Index... index) const {
    i64 offset;
    T element{};
    if (find({index...}, offset)) element = data[offset];
    if constexpr (fn::is_float<T>) return to_float(element);
    else return element;
  }

  template <class Value, class... Index>
  DG_DEVICE void store(Value value, bool sound, Index... index) const {
    i64 offset;
    if (!find({index...}, offset)) return;
    if constexpr (fn::is_float<T>) data[offset] = round_to<T>(sound ? value : not_a_number());
    else data[offset] = value;
  }

 private:
  DG_DEVICE bool find(const i64 (&index)[Dims], i64& offset) const {
    bool inside = true;
    offset = 0;
    DG_UNROLL
    for (int dim = 0; dim < Dims; ++dim) {
      const u64 from_start = index[dim] + (index[dim] < 0 ? size[dim] : 0);
      inside &= from_start < u64(size[dim]);
      offset += from_start * stride[dim];
    }
    return inside;
  }
};

template <class T> struct Captured<T, 0> {
  T* data;

  DG_DEVICE auto load() const {
    if constexpr (fn::is_float<T>) return to_float(*data);
    else return *data;
  }
};

// An `Epilogue` for the owner of a sum, with the lambdas that follow the bias and the residual.
template <class Epilogue, class Last, class Store> struct EpilogueWithLambdas : Epilogue {
  static constexpr int lambda_instructions = Last::instructions + Store::instructions;
  static constexpr bool stores_itself = Store::instructions > 0;

  Last last;
  Store store_lambda;

  DG_DEVICE float apply_lambdas(float value, int row, int col, const Tile& local,
                                bool sound) const {
    const Place place{row, col, local.row, local.col};
    value = last(value, place);
    return store_lambda(sound ? value : not_a_number(), place, sound);
  }
};

}  // namespace dg
