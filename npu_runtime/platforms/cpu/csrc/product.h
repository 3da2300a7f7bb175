// Products of activations with packed weights, several in one parallel loop.
#pragma once

#include "kernels.h"

namespace npu {

struct Product {
  float* out;
  const float* x;
  int64_t rows, out_stride, x_stride;
  PackedWeight weight;
  const float* bias;  // may be null
};

// Each product has at least one row.
void multiply(const Product* products, int64_t count, ThreadPool& pool);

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
      return body(BFloat16{});
  }
}

}  // namespace npu
