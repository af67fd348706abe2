// What every form of the matrix multiplication y = activation(x Wᵀ + bias) shares.
#pragma once

#include "elementwise.h"
#include "parallel.h"

namespace jaxbart {

struct Product {
  const void* x;       // [rows, ins], in bfloat16 for MultiplyInBfloat16 and otherwise float32
  const void* weight;  // [outs, ins], as checkpoints store it
  const float* scale;  // [outs] for int8 weights, and null for floats
  const float* bias;   // [outs], or null
  float* y;            // [rows, outs]
  int64_t ins, outs;
  Activation activation;
  std::vector<int64_t> live;  // The rows to multiply. Below, "row r" is the r-th of these.

  int64_t rows() const { return live.size(); }
  template <typename Input = float>
  const Input* Row(int64_t row) const {
    return static_cast<const Input*>(x) + live[row] * ins;
  }

  // The weights of one output. Past the last output that one is repeated, to fill a tile.
  template <typename Weight>
  const Weight* WeightsOf(int64_t out) const {
    return static_cast<const Weight*>(weight) + std::min(out, outs - 1) * ins;
  }

  // Results are written a strip at a time, an order that the processor does not foresee.
  void PrefetchResults(int64_t row, int64_t first, int64_t count) const {
    const float* results = y + live[row] * outs + first;
    for (int64_t i = 0; i < count; i += kCacheLine / 4)
      __builtin_prefetch(results + i, /*write=*/1);
  }

  // Turns one row's sums for `count` outputs from `first` on into results, and stores them.
  void Finish(int64_t row, int64_t first, int64_t count, const float* sums, float row_scale) const {
    auto finish = &Product::FinishWith<Unchanged>;
    switch (activation) {
      case Activation::kGelu:
        finish = scale ? &Product::FinishWith<RoughGelu> : &Product::FinishWith<Gelu>;
        break;
      case Activation::kGeluTanh: finish = &Product::FinishWith<GeluTanh>; break;
      case Activation::kRelu: finish = &Product::FinishWith<Relu>; break;
      case Activation::kSilu: finish = &Product::FinishWith<Silu>; break;
      case Activation::kNone: break;
    }
    (this->*finish)(y + live[row] * outs, first, std::min(first + count, outs), sums, row_scale);
  }

  template <Floats (*kActivate)(Floats)>
  [[gnu::flatten]] void FinishWith(float* results, int64_t out, int64_t end, const float* sums,
                                   float row_scale) const {
    const float *scales = scale, *biases = bias;  // Copies can stay in registers.
    auto finish = [&](int64_t count) {
      Floats result = Load(sums);
      if (scales) result *= LoadUpTo(scales + out, count) * row_scale;
      if (biases) result += LoadUpTo(biases + out, count);
      StoreUpTo(results + out, count, kActivate(result));
    };
    for (; out + kLanes <= end; out += kLanes, sums += kLanes) finish(kLanes);
    if (out < end) finish(end - out);
  }
};

constexpr int kBlock = 64;  // Inputs that are rotated together, for int8.
constexpr int kBlockVectors = kBlock / kLanes;

// Floats are summed a span of inputs at a time, so that the rows at hand stay in the L1 cache.
constexpr int kSpan = 1024;

// Walks the weights that come next into the L2 cache, at an even pace, while these are multiplied.
struct Prefetcher {
  const char* next;
  int64_t stride;

  void Step() {
    __builtin_prefetch(next, /*write=*/0, /*locality=*/2);
    next += stride;
  }
};

}  // namespace jaxbart
