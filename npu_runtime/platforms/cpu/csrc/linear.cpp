// Packing, dense projections, and embedding look-ups in the same packing.
#include "product.h"
#include "vec.h"

namespace npu {
namespace {

// Where a panel keeps this lane of row k.
template <class T>
constexpr int64_t place_of(int64_t k, int64_t lane) {
  constexpr int kRun = kInterleaved<T>;
  return (k / kRun * kLanes + lane) * kRun + k % kRun;
}

// Its own inverse.
template <class T>
T toggle_offset(T value) {
  if constexpr (std::is_same_v<T, int8_t>) return static_cast<int8_t>(value ^ isa::kWeightOffset);
  return value;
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
  T* const to = static_cast<T*>(args.panels) + panel * kLanes * round_up(width, kGroup);
  for (int64_t begin = 0; begin < width; begin += kDepthAtOnce) {
    const int64_t end = std::min(begin + kDepthAtOnce, width);
    for (int lane = 0; lane < lanes; ++lane) {
      for (int64_t k = begin; k < end; ++k) {
        to[place_of<T>(k, lane)] = toggle_offset(read_unaligned<T>(from + lane * width + k));
      }
    }
  }
}

Product product_of(const Linear& args) {
  return {args.out, args.x, args.rows, args.weight.out_features, args.x_stride, args.weight, args.bias};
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

Error run(const Embed& args, ThreadPool& pool) {
  if (!all_within(args.token_ids, args.rows, 0, args.weight.out_features)) {
    return "embed: a token id is outside the vocabulary";
  }
  const int64_t width = args.weight.in_features;
  with_element_type(args.weight.element, [&](auto element) {
    using T = decltype(element);
    for_each_row(pool, args.rows, width, [&](int64_t row) {
      const int32_t token = args.token_ids[row];
      const T* panel =
          static_cast<const T*>(args.weight.panels) + token / kLanes * kLanes * round_up(width, kGroup);
      const float scale =
          static_cast<float>(args.scale) * (args.weight.scales ? args.weight.scales[token] : 1);
      for (int64_t k = 0; k < width; ++k) {
        args.out[row * width + k] = to_float(toggle_offset(panel[place_of<T>(k, token % kLanes)])) * scale;
      }
    });
  });
  return nullptr;
}

}  // namespace npu
