// Products of activations with packed weights, several in one parallel loop.
#pragma once

#include "kernels.h"

namespace npu {

struct Product {
  float* out;
  const float* x;
  int64_t rows, out_stride, x_stride;
  PackedWeight weight;
  const float* bias = nullptr;
  const int64_t* x_rows = nullptr;  // the row of x that each row reads, if not its own

  const float* input(int64_t row) const { return x + (x_rows ? x_rows[row] : row) * x_stride; }
};

// One or more, all of one element type.
void multiply(const Product* products, int64_t count, ThreadPool& pool);

// What `multiply` reads for this product alone.
Streams streams_of(const Product& product, const ThreadPool& pool);

// One of the matrices that lie end to end in `stack`.
PackedWeight matrix_of(const PackedWeight& stack, int64_t index);

template <class Body>
void with_element_type(Element element, Body body) {
  switch (element) {
    case Element::kFloat:
      return body(float{});
    case Element::kHalf:
      return body(Half{});
    case Element::kBFloat16:
    case Element::kRoundingBFloat16:
      return body(BFloat16{});
    case Element::kInt8:
      return body(int8_t{});
  }
}

// One task's part of a product. Strip s is the panels s, s + spacing, s + 2 * spacing and so on. They lie far
// apart, so that the next strip continues each of several long streams, which memory serves fastest.
struct Block {
  Range rows, strips;
  int64_t panels, spacing;  // of a strip
};

}  // namespace npu
