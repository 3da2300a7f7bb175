// Dense projections, and embedding look-ups in the same packing.
#include "product.h"
#include "vec.h"

namespace npu {
namespace {

float read_lane(const float* row, int lane) { return row[lane]; }
float read_lane(const Half* row, int lane) { return isa::to_float(row[lane]); }
float read_lane(const BFloat16* row, int lane) {
  return bit_cast<float>(uint32_t{row[lane % 8 * 2 + lane / 8].bits} << 16);
}

}  // namespace

Error run(const Linear& args, ThreadPool& pool) {
  const int64_t width = args.weight.out_features;
  const Product product{args.out, args.x, args.rows, width, args.x_stride, args.weight, args.bias};
  multiply(&product, 1, pool);
  return nullptr;
}

Error run(const HeadLinear& args, ThreadPool& pool) {
  const int64_t in = args.weights.in_features, out = args.weights.out_features;
  Product* const products = scratch<Product>(args.heads);
  for (int64_t head = 0; head < args.heads; ++head) {
    products[head] = {args.out + head * out,
                      args.x + head * in,
                      args.rows,
                      args.heads * out,
                      args.x_stride,
                      matrix_of(args.weights, head),
                      nullptr};
  }
  multiply(products, args.heads, pool);
  return nullptr;
}

Error run(const Embed& args, ThreadPool& pool) {
  if (!all_within(args.token_ids, args.rows, 0, args.weight.out_features)) {
    return "embed: a token id is outside the vocabulary";
  }
  const int64_t width = args.weight.in_features;
  const auto scale = static_cast<float>(args.scale);
  with_weight_type(args.weight, [&](auto element) {
    const auto* panels = static_cast<const decltype(element)*>(args.weight.panels);
    for_each_row(pool, args.rows, width, [&](int64_t row) {
      const int32_t token = args.token_ids[row];
      const auto* panel = panels + token / kLanes * width * kLanes;
      for (int64_t k = 0; k < width; ++k) {
        args.out[row * width + k] = read_lane(panel + k * kLanes, token % kLanes) * scale;
      }
    });
  });
  return nullptr;
}

}  // namespace npu
