// Kernels that work row by row: norms, rotary, activations, sums, and the selection or mean of rows.
#include <cmath>

#include "activation.h"

namespace npu {
namespace {

void add_in_place(float* sum, const float* x, int64_t width) {
  for (int64_t i = 0; i < width; ++i) sum[i] += x[i];
}

float mean_of(const float* x, int64_t width) {
  Vec sums = splat(0);
  for_each_vec(width, [&](int64_t i, int64_t count) { sums = sums + load_up_to(x + i, count); });
  return lane_sum(sums) / width;
}

float mean_square_of(const float* x, int64_t width) { return sum_of_squares(x, width) / width; }

void normalise(float* out, const float* x, const float* weight, int64_t width, float mean_square,
               float epsilon) {
  const float scale = 1 / std::sqrt(mean_square + epsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

void rotate(float* heads, int64_t count, const float* cos, const Rotary& args) {
  const int64_t half = args.rotary_size / 2;
  const float* sin = cos + half;
  for (int64_t head = 0; head < count; ++head) {
    float* __restrict first = heads + head * args.head_size;
    float* __restrict second = first + half;
    for (int64_t i = 0; i < half; ++i) {
      const float a = first[i], b = second[i];
      first[i] = a * cos[i] - b * sin[i];
      second[i] = b * cos[i] + a * sin[i];
    }
  }
}

}  // namespace

Error run(const RmsNorm& args, ThreadPool& pool) {
  const int64_t row_width = args.groups * args.width;
  for_each_row(pool, args.rows, row_width, [&](int64_t row) {
    const float* x = args.x + row * args.x_stride;
    if (args.residual) {
      add_in_place(args.residual + row * row_width, x, row_width);
      x = args.residual + row * row_width;
    }
    for (int64_t start = 0; start < row_width; start += args.width) {
      normalise(args.out + row * row_width + start, x + start, args.weight, args.width,
                mean_square_of(x + start, args.width), static_cast<float>(args.epsilon));
    }
  });
  return nullptr;
}

Error run(const MeanSquare& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    args.out[row * args.out_stride] = mean_square_of(args.x + row * args.x_stride, args.width);
  });
  return nullptr;
}

Error run(const NormaliseByMeans& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    normalise(args.out + row * args.width, args.x + row * args.x_stride, args.weight, args.width,
              args.summed_means[row * args.means_stride] / args.ranks, static_cast<float>(args.epsilon));
  });
  return nullptr;
}

Error run(const LayerNorm& args, ThreadPool& pool) {
  const int64_t width = args.width;
  for_each_row(pool, args.rows, width, [&](int64_t row) {
    const float* x = args.x + row * args.x_stride;
    float* const out = args.out + row * width;
    if (args.residual) {
      const float* const residual = args.residual + row * width;
      for (int64_t i = 0; i < width; ++i) out[i] = x[i] + residual[i];
      x = out;
    }
    const float mean = mean_of(x, width);
    // The next row arrives while this one waits for its sums.
    prefetch_range(args.x + (row + 1) * args.x_stride, width * sizeof(float));
    if (args.residual) prefetch_range(args.residual + (row + 1) * width, width * sizeof(float));
    prefetch_range(out + width, width * sizeof(float));
    for (int64_t i = 0; i < width; ++i) out[i] = x[i] - mean;
    const float scale = 1 / std::sqrt(mean_square_of(out, width) + static_cast<float>(args.epsilon));
    for (int64_t i = 0; i < width; ++i) out[i] = out[i] * scale * args.weight[i] + args.bias[i];
  });
  return nullptr;
}

Error run(const Rotary& args, ThreadPool& pool) {
  if (!all_within(args.positions, args.rows, 0, args.max_positions)) {
    return "rotary: a position is outside the table";
  }
  const int64_t row_width = (args.query_heads + args.key_heads) * args.head_size;
  for_each_row(pool, args.rows, row_width, [&](int64_t row) {
    const float* cos = args.cos_sin + args.positions[row] * args.rotary_size;
    rotate(args.query + row * args.query_stride, args.query_heads, cos, args);
    rotate(args.key + row * args.key_stride, args.key_heads, cos, args);
  });
  return nullptr;
}

Error run(const SwiGlu& args, ThreadPool& pool) {
  const int64_t width = args.width;
  for_each_row(pool, args.rows, 2 * width, [&](int64_t row) {
    const float* x = args.x + row * 2 * width;
    float* out = args.out + row * width;
    with_activation(args.activation, [&](auto activate) {
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec gate = load_up_to(x + i, width - i), up = load_up_to(x + width + i, width - i);
        store_up_to(out + i, width - i, activate(gate, up));
      }
    });
  });
  return nullptr;
}

Error run(const Gelu& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    store_gelu(args.out + row * args.width, args.x + row * args.width, args.width, args.kind);
  });
  return nullptr;
}

Error run(const MeanRows& args, ThreadPool& pool) {
  if (!covers_rows(args.query_ends, args.texts, args.rows))
    return "mean_rows: the texts do not cover the rows";
  const int64_t width = args.width;
  pool.parallel_for(args.texts, [&](int64_t text) {
    const Range rows = rows_of(args.query_ends, text);
    float* const out = args.out + text * width;
    std::fill_n(out, width, 0.0f);
    for (int64_t row = rows.begin; row < rows.end; ++row) add_in_place(out, args.x + row * width, width);
    const float count = rows.size();
    for (int64_t i = 0; i < width; ++i) out[i] /= count;
  });
  return nullptr;
}

Error run(const Gate& args, ThreadPool& pool) {
  const int64_t width = args.width;
  for_each_row(pool, args.rows, 2 * width, [&](int64_t row) {
    const float* gates = args.gate + row * args.gate_stride;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = args.gate_width == 1 ? splat(*gates) : load_up_to(gates + i, width - i);
      const Vec x = load_up_to(args.x + row * width + i, width - i);
      store_up_to(args.out + row * width + i, width - i, x * (args.silu ? silu(gate) : sigmoid(gate)));
    }
  });
  return nullptr;
}

Error run(const Add& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    for (int64_t i = row * args.width; i < (row + 1) * args.width; ++i) args.out[i] = args.x[i] + args.y[i];
  });
  return nullptr;
}

Error run(const SelectRows& args, ThreadPool& pool) {
  if (!all_within(args.indices, args.rows, 0, args.x_rows)) {
    return "select_rows: an index is outside the input";
  }
  for_each_row(pool, args.rows, args.width, [&](int64_t row) {
    std::copy_n(args.x + args.indices[row] * args.width, args.width, args.out + row * args.width);
  });
  return nullptr;
}

}  // namespace npu
