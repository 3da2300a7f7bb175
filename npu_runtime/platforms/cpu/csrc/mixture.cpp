// A mixture of experts: the choice of experts, and their gated MLPs.
//
// Rows are grouped by expert, so a step reads each chosen expert once and no other at all. A row's experts
// are added in the order of its choices, whichever rows share them.
#include <numeric>

#include "product.h"
#include "vec.h"

namespace npu {
namespace {

constexpr float kLeastTotalWeight = 1e-20f;

void score_experts(float* scores, const float* logits, const Route& args) {
  const int64_t count = args.experts;
  const Vec peak = splat(*std::max_element(logits, logits + count));
  Vec total = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec given = load_up_to(logits + i, count - i, -kInfinity);
    const Vec score = args.sigmoid ? sigmoid(given) : exp(given - peak);
    store_up_to(scores + i, count - i, score);
    total = total + score;
  }
  if (args.sigmoid) return;
  const float scale = 1 / lane_sum(total);
  for (int64_t i = 0; i < count; ++i) scores[i] *= scale;
}

// Moves the `wanted` best candidates to the front, best first. Even with NaNs they are distinct and valid.
void take_best(int32_t* candidates, int64_t count, int64_t wanted, const float* merits) {
  for (int64_t taken = 0; taken < wanted; ++taken) {
    int32_t* best = std::max_element(candidates + taken, candidates + count,
                                     [merits](int32_t a, int32_t b) { return merits[a] < merits[b]; });
    std::swap(candidates[taken], *best);
  }
}

// Lists the experts of the groups whose two best merits add up to the most. Returns their number.
int64_t list_candidates(int32_t* candidates, int32_t* groups, float* merits, const Route& args) {
  const int64_t size = args.experts / args.groups;
  std::iota(groups, groups + args.groups, 0);
  if (args.top_groups < args.groups) {
    float* const group_merits = merits + args.experts;
    for (int64_t group = 0; group < args.groups; ++group) {
      std::iota(candidates, candidates + size, group * size);
      take_best(candidates, size, 2, merits);
      group_merits[group] = merits[candidates[0]] + merits[candidates[1]];
    }
    take_best(groups, args.groups, args.top_groups, group_merits);
  }
  for (int64_t i = 0; i < args.top_groups; ++i) {
    std::iota(candidates + i * size, candidates + (i + 1) * size, groups[i] * size);
  }
  return args.top_groups * size;
}

void route_row(const Route& args, int64_t row) {
  float* const scores = scratch<float>(2 * args.experts + args.groups);
  float* const merits = scores + args.experts;
  int32_t* const candidates = scratch<int32_t>(args.experts + args.groups);
  score_experts(scores, args.logits + row * args.logits_stride, args);
  for (int64_t i = 0; i < args.experts; ++i) merits[i] = scores[i] + (args.bias ? args.bias[i] : 0);
  const int64_t count = list_candidates(candidates, candidates + args.experts, merits, args);
  take_best(candidates, count, args.top_k, merits);

  float total = kLeastTotalWeight;
  for (int64_t i = 0; i < args.top_k; ++i) total += scores[candidates[i]];
  const float scale = static_cast<float>(args.scale) / (args.normalise ? total : 1);
  for (int64_t i = 0; i < args.top_k; ++i) {
    args.ids[row * args.top_k + i] = candidates[i];
    args.weights[row * args.top_k + i] = scores[candidates[i]] * scale;
  }
}

// Where each choice of a row lies once the choices are sorted by expert.
struct Grouping {
  static constexpr int64_t kElsewhere = -1;

  explicit Grouping(const Experts& args)
      : starts(args.count + 1), places(args.rows * args.top_k, kElsewhere) {
    const auto each_local_choice = [&](auto body) {
      for (int64_t choice = 0; choice < args.rows * args.top_k; ++choice) {
        const int64_t expert = args.ids[choice] - args.first;
        if (expert >= 0 && expert < args.count) body(choice, expert);
      }
    };
    each_local_choice([&](int64_t, int64_t expert) { ++starts[expert + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int64_t> next = starts;
    each_local_choice([&](int64_t choice, int64_t expert) { places[choice] = next[expert]++; });
  }

  std::vector<int64_t> starts, places;
};

void multiply_groups(float* out, const float* x, const PackedWeight& stack, const Grouping& grouping,
                     ThreadPool& pool) {
  const int64_t in_width = stack.in_features, out_width = stack.out_features;
  std::vector<Product> products;
  for (size_t expert = 0; expert + 1 < grouping.starts.size(); ++expert) {
    const int64_t start = grouping.starts[expert], rows = grouping.starts[expert + 1] - start;
    if (rows == 0) continue;
    products.push_back({out + start * out_width, x + start * in_width, rows, out_width, in_width,
                        matrix_of(stack, expert), nullptr});
  }
  multiply(products.data(), products.size(), pool);
}

}  // namespace

Error run(const Route& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.experts * args.top_k, [&](int64_t row) { route_row(args, row); });
  return nullptr;
}

Error run(const Experts& args, ThreadPool& pool) {
  const int64_t hidden = args.gate_up.in_features, inner = args.down.in_features;
  const Grouping grouping(args);
  const int64_t choices = grouping.starts.back();
  float* const grouped = args.workspace;
  float* const projected = grouped + choices * hidden;
  float* const gated = projected + choices * 2 * inner;

  // Calls `body(choice, its row of grouped)` for the row's choices among these experts.
  const auto each_choice = [&](int64_t row, auto body) {
    for (int64_t choice = row * args.top_k; choice < (row + 1) * args.top_k; ++choice) {
      const int64_t place = grouping.places[choice];
      if (place != Grouping::kElsewhere) body(choice, grouped + place * hidden);
    }
  };
  for_each_row(pool, args.rows, args.top_k * hidden, [&](int64_t row) {
    each_choice(row, [&](int64_t, float* input) { std::copy_n(args.x + row * hidden, hidden, input); });
  });
  multiply_groups(projected, grouped, args.gate_up, grouping, pool);
  run(SwiGlu{gated, projected, choices, inner}, pool);
  multiply_groups(grouped, gated, args.down, grouping, pool);
  for_each_row(pool, args.rows, args.top_k * hidden, [&](int64_t row) {
    float* __restrict const out = args.out + row * hidden;
    std::fill_n(out, hidden, 0.0f);
    each_choice(row, [&](int64_t choice, const float* output) {
      const float weight = args.weights[choice];
      for (int64_t i = 0; i < hidden; ++i) out[i] += weight * output[i];
    });
  });
  return nullptr;
}

Error run(const Tally& args, ThreadPool&) {
  if (!all_within(args.ids, args.num_ids, 0, args.num_counts)) return "tally: an id is outside the counts";
  for (int64_t i = 0; i < args.num_ids; ++i) ++args.counts[args.ids[i]];
  return nullptr;
}

}  // namespace npu
