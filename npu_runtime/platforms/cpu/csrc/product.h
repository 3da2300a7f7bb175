// Products of activations with packed weights, several in one parallel loop.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace npu {

struct Product {
  float* out;
  const float* x;
  int64_t rows, out_stride, x_stride;
  PackedWeight weight;
  const float* bias = nullptr;
  const int64_t* x_rows = nullptr;  // the row of x that each row reads, if not its own
  // Whether `out` gets the activation of the outputs' two halves, which `can_gate` must allow.
  bool is_gated = false;
  Activation activation = {};
  GeluKind gelu = GeluKind::kNone;  // for outputs that are not gated

  const float* input(int64_t row) const { return x + (x_rows ? x_rows[row] : row) * x_stride; }
};

// Whether a strip can take the same features from both halves of the outputs.
inline bool can_gate(const PackedWeight& weight) { return weight.out_features % kPaddedOutputs == 0; }

// One or more, all of one element type.
void multiply(const Product* products, int64_t count, ThreadPool& pool);

// What `multiply` reads for this product alone.
Streams streams_of(const Product& product, const ThreadPool& pool);

// One of the matrices that lie end to end in `stack`.
PackedWeight matrix_of(const PackedWeight& stack, int64_t index);

template <class Body>
void with_float_type(Element element, Body body) {
  if (element == Element::kFloat) return body(float{});
  if (element == Element::kHalf) return body(Half{});
  body(BFloat16{});
}

// Half of a common L2 cache.
constexpr int64_t kInputBlockBytes = 512 << 10;

// How many rows of inputs fill kInputBlockBytes, as a multiple of `unit` up to `most`.
inline int64_t rows_that_fit(int64_t row_bytes, int64_t unit, int64_t most) {
  return std::clamp<int64_t>(kInputBlockBytes / row_bytes, 2 * unit, most) / unit * unit;
}

// One task's part of a product. Strip s is the panels s, s + spacing, s + 2 * spacing and so on. They lie far
// apart, so that the next strip continues each of several long streams, which memory serves fastest.
struct Block {
  Range rows, strips;
  int64_t panels, spacing;  // of a strip
  // `start` receives the first row of the first strip. The strides count the floats from there to the next
  // row, and to the strip's next panel.
  struct {
    float* start;
    int64_t row_stride, panel_stride;
  } out;

  int64_t panel(int64_t strip, int64_t index) const { return strip + index * spacing; }

  float* output(int64_t row, int64_t strip, int64_t index) const {
    return out.start + (row - rows.begin) * out.row_stride + (strip - strips.begin) * kLanes +
           index * out.panel_stride;
  }

  // Stores would wait for their lines one by one.
  void fetch_outputs(Range some_rows, int64_t strip) const {
    for (int64_t index = 0; index < panels; ++index) {
      const float* to = output(some_rows.begin, strip, index);
      for (int64_t row = 0; row < some_rows.size(); ++row, to += out.row_stride) __builtin_prefetch(to, 1, 2);
    }
  }
};

// When a block is summed in slices of its depth: how many groups lie between the start of these weights and
// that of the next ones.
inline int64_t groups_to_next_weights(const Block& block, int64_t strip, Range depth, int64_t groups) {
  if (strip + 1 < block.strips.end) return groups;
  return depth.end < groups ? depth.size() - (block.strips.size() - 1) * groups : groups - depth.begin;
}

}  // namespace npu
