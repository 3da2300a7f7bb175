// Lays weights out in panels, and reads an embedding's rows back from them.
#include <cmath>

#include "compact_packing.h"
#include "integer_panel.h"
#include "product.h"
#include "rotation.h"

namespace npu {
namespace {

float to_float(float value) { return value; }
float to_float(Half value) { return isa::to_float(value); }
float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

// Where a panel of floats keeps this lane of row k.
template <class T>
constexpr int64_t place_of(int64_t k, int64_t lane) {
  constexpr int kRun = kInterleaved<T>;
  return (k / kRun * kLanes + lane) * kRun + k % kRun;
}

int64_t lanes_of(int64_t panel, int64_t out_features) {
  return std::min<int64_t>(out_features - panel * kLanes, kLanes);
}

// Writes these rows of a plain panel to `to`, and leaves its padding as it is.
template <class T>
void pack_floats(T* to, const Pack& args, int64_t panel, Range depth) {
  constexpr int64_t kDepthAtOnce = 256, kRun = kInterleaved<T>;
  const int64_t width = std::min(args.in_features, depth.end) - depth.begin;
  const int64_t lanes = lanes_of(panel, args.out_features);
  const T* const from = static_cast<const T*>(args.matrix) + panel * kLanes * args.in_features + depth.begin;
  for (int64_t begin = 0; begin < width; begin += kDepthAtOnce) {
    const int64_t end = std::min(begin + kDepthAtOnce, width);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const T* const row = from + lane * args.in_features;
      int64_t k = begin;
      for (; k + kRun <= end; k += kRun)
        std::memcpy(to + k * kLanes + lane * kRun, row + k, kRun * sizeof(T));
      if (k < end) std::memcpy(to + place_of<T>(k, lane), row + k, sizeof(T));
    }
  }
}

// The raw runs go in the panels' order, so they have a second pass once they are counted.
void pack_compactly(const Pack& args, ThreadPool& pool) {
  const int64_t depth = round_up(args.in_features, kGroup), panels = ceil_div(args.out_features, kLanes);
  const CompactPanel layout(depth);
  const auto start_of = [&](int64_t panel) {
    return static_cast<uint8_t*>(args.panels) + panel * layout.bytes;
  };
  const auto header_of = [&](int64_t panel) {
    return reinterpret_cast<CompactPanel::Header*>(start_of(panel));
  };
  pool.parallel_for(panels, [&](int64_t panel) {
    BFloat16* const plain = scratch<BFloat16>(depth * kLanes);
    const bool is_padded = depth > args.in_features || lanes_of(panel, args.out_features) < kLanes;
    if (is_padded) std::fill_n(plain, depth * kLanes, BFloat16{});
    pack_floats(plain, args, panel, {0, depth});
    write_compact_panel(start_of(panel), plain, layout);
  });
  for (int64_t panel = 0; panel < panels; ++panel) {
    header_of(panel)->first_raw = *args.raw_runs;
    *args.raw_runs += header_of(panel)->raw_runs;
  }
  pool.parallel_for(panels, [&](int64_t panel) {
    const uint8_t* const is_raw = start_of(panel) + sizeof(CompactPanel::Header);
    int64_t place = header_of(panel)->first_raw;
    for (int64_t run = 0; run < layout.runs; ++run) {
      if (!is_raw[run]) continue;
      BFloat16 plain[CompactPanel::kRunWeights] = {};
      pack_floats(plain, args, panel, {run * layout.kRunDepth, (run + 1) * layout.kRunDepth});
      write_raw_highs(args.raw_highs + place++ * layout.kRunWeights, plain);
    }
  });
}

// A power of two takes the magnitude out of an output's scales, so that float16 holds them.
void pack_scales(const PackIntegers& args, const IntegerPanel& layout, uint8_t* panel, int64_t first_output) {
  const PackedWeight& weight = args.weight;
  const int64_t lanes = lanes_of(first_output / kLanes, weight.out_features);
  const int64_t given = ceil_div(args.columns, args.group_size);
  const float* const scales = args.scales + first_output * given;
  auto* const output_scales = reinterpret_cast<float*>(panel);
  for (int64_t lane = 0; lane < lanes; ++lane) {
    float peak = std::numeric_limits<float>::min();
    for (int64_t i = 0; i < given; ++i) peak = std::max(peak, std::fabs(scales[lane * given + i]));
    output_scales[lane] = weight.has_group_scales ? std::ldexp(1.0f, std::ilogb(peak)) : scales[lane];
  }
  for (int64_t group = 0; weight.has_group_scales && group < layout.groups; ++group) {
    uint8_t* const to = panel + layout.kGroupsAt + group * layout.group_bytes;
    const int64_t source = group * weight.group_size / args.group_size;
    float relative[kLanes] = {};
    for (int64_t lane = 0; lane < lanes; ++lane) {
      relative[lane] = scales[lane * given + source] / output_scales[lane];
      if (!weight.has_zero_points) continue;
      to[layout.kOffsetsAt + lane] =
          kSymmetricZeroPoint - args.zero_points[(first_output + lane) * given + source];
    }
    store(reinterpret_cast<Half*>(to), load(relative));
  }
}

// Columns past the last meet inputs of zero, so their weights do not matter.
void pack_values(const PackIntegers& args, uint8_t* weights, int64_t first_output) {
  using Step = Vector<uint8_t, isa::kDotDepth>;
  const int64_t lanes = lanes_of(first_output / kLanes, args.weight.out_features);
  const bool is_int4 = args.weight.element == Element::kInt4;
  for (int64_t k = 0; k < args.columns; k += kGroup) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const uint8_t* const from = args.values + (first_output + lane) * args.columns + k;
      Step steps[kGroup / isa::kDotDepth] = {};
      if (k + kGroup <= args.columns) {
        std::memcpy(steps, from, kGroup);
      } else {
        std::memcpy(steps, from, args.columns - k);
      }
      Step* const to = reinterpret_cast<Step*>(weights + k * kLanes / (is_int4 ? 2 : 1)) + lane;
      for (int i = 0; i < kGroup / isa::kDotDepth; i += 2) {
        if (is_int4) {
          to[i / 2 * kLanes] = steps[i] | steps[i + 1] << 4;
        } else {
          to[i * kLanes] = steps[i] ^ uint8_t { isa::kWeightOffset };
          to[(i + 1) * kLanes] = steps[i + 1] ^ uint8_t { isa::kWeightOffset };
        }
      }
    }
  }
}

template <class T>
void read_floats(float* out, const PackedWeight& weight, int64_t output) {
  const T* const panel = static_cast<const T*>(weight.panels) + output / kLanes * kLanes * weight.depth;
  for (int64_t k = 0; k < weight.in_features; ++k) out[k] = to_float(panel[place_of<T>(k, output % kLanes)]);
}

void read_compact(float* out, const PackedWeight& weight, int64_t output) {
  const CompactPanel layout(weight.depth);
  const auto* const panel = static_cast<const uint8_t*>(weight.panels) + output / kLanes * layout.bytes;
  CompactReader<1> reader(weight, panel, 0, 0);
  BFloat16 run[CompactPanel::kRunWeights];
  for (int64_t first = 0; first < weight.in_features; first += layout.kRunDepth) {
    reader.expand({run}, 0);
    const int64_t count = std::min<int64_t>(layout.kRunDepth, weight.in_features - first);
    for (int64_t k = 0; k < count; ++k)
      out[first + k] = to_float(run[place_of<BFloat16>(k, output % kLanes)]);
  }
}

int integer_at(const PackedWeight& weight, const PanelReader& panel, int64_t k, int64_t lane) {
  if (weight.element == Element::kInt8)
    return int8_t(panel.weights()[step_place(k, lane)] ^ isa::kWeightOffset);
  const int64_t step = k / isa::kDotDepth;
  const uint8_t both = panel.weights()[step_place(step / 2 * isa::kDotDepth + k % isa::kDotDepth, lane)];
  return table_of(weight.levels)[step % 2 ? both >> 4 : both & 15];
}

// Undoes, in reverse, what an InputTile does to the inputs.
void read_integers(float* out, const PackedWeight& weight, int64_t output) {
  const IntegerPanel layout(weight);
  const PanelReader panel(weight, layout, output / kLanes);
  const int64_t lane = output % kLanes;
  std::fill_n(out, weight.in_features, 0.0f);
  for (int64_t first = 0, group = 0; first < weight.depth; first += weight.group_size, ++group) {
    const int64_t count = std::min(weight.group_size, weight.depth - first);
    float scales[kLanes], offsets[kLanes], values[kLargestGroup];
    store(scales, panel.output_scales() * panel.group_scales(group));
    store(offsets, weight.has_zero_points ? panel.offsets(group) : splat(0));
    for (int64_t i = 0; i < count; ++i)
      values[i] = integer_at(weight, panel, first + i, lane) + offsets[lane];
    if (weight.is_rotated) {
      Vec block[kRotatedVecs];
      std::memcpy(block, values, sizeof(block));
      rotate(block);
      std::memcpy(values, block, sizeof(block));
    }
    for (int64_t i = 0, k = first; i < count; ++i, ++k) {
      const int64_t input = weight.order ? weight.order[k] : k;
      if (input >= weight.in_features) continue;
      out[input] += values[i] * scales[lane] * (weight.input_scales ? weight.input_scales[k] : 1);
    }
  }
}

}  // namespace

Error run(const Pack& args, ThreadPool& pool) {
  if (args.raw_highs) {
    if (!kCompactsWeights) return "pack: this build reads no compact panels";
    pack_compactly(args, pool);
    return nullptr;
  }
  const int64_t depth = round_up(args.in_features, kGroup);
  with_float_type(args.element, [&](auto element) {
    pool.parallel_for(ceil_div(args.out_features, kLanes), [&](int64_t panel) {
      pack_floats(static_cast<decltype(element)*>(args.panels) + panel * kLanes * depth, args, panel,
                  {0, depth});
    });
  });
  return nullptr;
}

Error run(const PackIntegers& args, ThreadPool& pool) {
  const PackedWeight& weight = args.weight;
  if (weight.order && !all_within(weight.order, weight.depth, 0, weight.in_features + 1)) {
    return "pack_integers: a column names no input";
  }
  const IntegerPanel layout(weight);
  if (layout.bytes != args.panel_bytes) return "pack_integers: the panels have another size";
  pool.parallel_for(ceil_div(weight.out_features, kLanes), [&](int64_t index) {
    uint8_t* const panel = static_cast<uint8_t*>(const_cast<void*>(weight.panels)) + index * layout.bytes;
    pack_scales(args, layout, panel, index * kLanes);
    pack_values(args, panel + layout.weights_at, index * kLanes);
  });
  return nullptr;
}

Error run(const Embed& args, ThreadPool& pool) {
  const PackedWeight& weight = args.weight;
  if (!all_within(args.token_ids, args.rows, 0, weight.out_features)) {
    return "embed: a token id is outside the vocabulary";
  }
  for_each_row(pool, args.rows, weight.in_features, [&](int64_t row) {
    float* const out = args.out + row * weight.in_features;
    if (is_integer(weight.element)) {
      read_integers(out, weight, args.token_ids[row]);
    } else if (weight.raw_highs) {
      read_compact(out, weight, args.token_ids[row]);
    } else {
      with_float_type(weight.element, [&](auto element) {
        read_floats<decltype(element)>(out, weight, args.token_ids[row]);
      });
    }
    for (int64_t k = 0; k < weight.in_features; ++k) out[k] *= static_cast<float>(args.scale);
  });
  return nullptr;
}

}  // namespace npu
