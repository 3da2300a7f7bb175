// Packing, dense projections, and embedding look-ups in the same packing.
#include "product.h"
#include "vec.h"

namespace npu {
namespace {

// Where a panel's row keeps this lane. In bfloat16, lanes i and i + 8 are neighbours.
template <class T>
constexpr int place_of(int lane) {
  return std::is_same_v<T, BFloat16> ? lane % 8 * 2 + lane / 8 : lane;
}

float to_float(float value) { return value; }
float to_float(Half value) { return isa::to_float(value); }
float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

template <class T>
void pack_panel(const Pack& args, int64_t panel) {
  constexpr int64_t kDepthAtOnce = 256;
  const int64_t width = args.in_features,
                lanes = std::min<int64_t>(args.out_features - panel * kLanes, kLanes);
  const T* const from = static_cast<const T*>(args.matrix) + panel * kLanes * width;
  T* const to = static_cast<T*>(args.panels) + panel * kLanes * width;
  for (int64_t begin = 0; begin < width; begin += kDepthAtOnce) {
    const int64_t end = std::min(begin + kDepthAtOnce, width);
    for (int lane = 0; lane < lanes; ++lane) {
      for (int64_t k = begin; k < end; ++k) {
        to[k * kLanes + place_of<T>(lane)] = read_unaligned<T>(from + lane * width + k);
      }
    }
  }
}

}  // namespace

Error run(const Pack& args, ThreadPool& pool) {
  with_element_type(args.element, [&](auto element) {
    pool.parallel_for(ceil_div(args.out_features, kLanes),
                      [&](int64_t panel) { pack_panel<decltype(element)>(args, panel); });
  });
  return nullptr;
}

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
  with_element_type(args.weight.element, [&](auto element) {
    const auto* panels = static_cast<const decltype(element)*>(args.weight.panels);
    for_each_row(pool, args.rows, width, [&](int64_t row) {
      const int32_t token = args.token_ids[row];
      const auto* panel = panels + token / kLanes * width * kLanes;
      for (int64_t k = 0; k < width; ++k) {
        args.out[row * width + k] =
            to_float(panel[k * kLanes + place_of<decltype(element)>(token % kLanes)]) * scale;
      }
    });
  });
  return nullptr;
}

}  // namespace npu
