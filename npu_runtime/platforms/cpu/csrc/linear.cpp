// Dense projections.
#include "product.h"

namespace npu {
namespace {

Product product_of(const Linear& args) {
  const int64_t width = args.weight.out_features / (args.is_gated ? 2 : 1);
  return {args.out,  args.x,  args.rows,          width, args.x_stride, args.weight,
          args.bias, nullptr, args.is_gated != 0, {},    args.gelu};
}

}  // namespace

Error run(const Linear& args, ThreadPool& pool) {
  if (args.is_gated && !can_gate(args.weight)) return "linear: these outputs cannot be gated";
  const Product product = product_of(args);
  multiply(&product, 1, pool);
  return nullptr;
}

void expect(const Linear& args, ThreadPool& pool) { pool.expect(streams_of(product_of(args), pool)); }

Error run(const HeadLinear& args, ThreadPool& pool) {
  const int64_t in = args.weights.in_features, out = args.weights.out_features;
  Product* const products = scratch<Product>(args.heads);
  for (int64_t head = 0; head < args.heads; ++head) {
    products[head] = {args.out + head * out, args.x + head * in, args.rows,
                      args.heads * out,      args.x_stride,      matrix_of(args.weights, head)};
  }
  multiply(products, args.heads, pool);
  return nullptr;
}

}  // namespace npu
