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
constexpr int64_t kMostRowsInRun = 192, kLeastRunsPerThread = 8;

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

// The choices among this rank's experts, sorted by expert.
struct Grouping {
  static constexpr int64_t kElsewhere = -1;

  explicit Grouping(const Experts& args) : places(args.rows * args.top_k, kElsewhere), rows(places.size()) {
    const auto each_local_choice = [&](auto body) {
      for (int64_t choice = 0; choice < args.rows * args.top_k; ++choice) {
        const int64_t expert = args.ids[choice] - args.first;
        if (expert >= 0 && expert < args.count) body(choice, expert);
      }
    };
    std::vector<int64_t> starts(args.count + 1);
    each_local_choice([&](int64_t, int64_t expert) { ++starts[expert + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t expert = 0; expert < args.count; ++expert) {
      const int64_t size = starts[expert + 1] - starts[expert], parts = ceil_div(size, kMostRowsInRun);
      for (int64_t part = 0; part < parts; ++part) {
        const Range own = part_of(size, parts, part);
        runs.push_back({expert, {starts[expert] + own.begin, starts[expert] + own.end}});
      }
    }
    each_local_choice([&](int64_t choice, int64_t expert) {
      places[choice] = starts[expert]++;
      rows[places[choice]] = choice / args.top_k;
    });
  }

  struct Run {
    int64_t expert;
    Range places;
  };

  std::vector<int64_t> places, rows;  // of each choice, and of each place
  std::vector<Run> runs;
};

// A row's gated inner features, and before them its gates and ups, unless the product gates them itself.
int64_t projected_width(const Experts& args) {
  return (can_gate(args.gate_up) ? 1 : 3) * args.down.in_features;
}

// Puts the outputs of some successive runs into their places in the workspace.
// `projected` has room for `projected_width` of each of their rows.
void run_mlps(const Experts& args, const Grouping& grouping, Range runs, float* projected, ThreadPool& pool) {
  const int64_t hidden = args.gate_up.in_features, inner = args.down.in_features;
  const int64_t first = grouping.runs[runs.begin].places.begin;
  const int64_t rows = grouping.runs[runs.end - 1].places.end - first;
  float* const gated = projected + rows * (projected_width(args) - inner);
  Product* const ups = scratch<Product>(2 * runs.size());
  Product* const downs = ups + runs.size();
  for (int64_t i = 0; i < runs.size(); ++i) {
    const auto [expert, places] = grouping.runs[runs.begin + i];
    const int64_t row = places.begin - first;
    const bool gates = can_gate(args.gate_up);
    const int64_t width = gates ? inner : 2 * inner;
    ups[i] = {projected + row * width, args.x, places.size(), width, hidden, matrix_of(args.gate_up, expert)};
    ups[i].x_rows = grouping.rows.data() + places.begin;
    ups[i].is_gated = gates;
    ups[i].activation = args.activation;
    if (args.gate_up_bias) ups[i].bias = args.gate_up_bias + expert * 2 * inner;
    downs[i] = {args.workspace + places.begin * hidden,
                gated + row * inner,
                places.size(),
                hidden,
                inner,
                matrix_of(args.down, expert)};
    if (args.down_bias) downs[i].bias = args.down_bias + expert * hidden;
  }
  multiply(ups, runs.size(), pool);
  if (!can_gate(args.gate_up)) run(SwiGlu{gated, projected, rows, inner, args.activation}, pool);
  multiply(downs, runs.size(), pool);
}

}  // namespace

Error run(const Route& args, ThreadPool& pool) {
  for_each_row(pool, args.rows, args.experts * args.top_k, [&](int64_t row) { route_row(args, row); });
  return nullptr;
}

Error run(const Experts& args, ThreadPool& pool) {
  const Grouping grouping(args);
  const int64_t hidden = args.gate_up.in_features, runs = grouping.runs.size();
  if (runs >= kLeastRunsPerThread * pool.threads()) {
    // A thread takes a run through both products, so what lies between them stays in its cache.
    pool.parallel_for(runs, [&](int64_t index) {
      thread_local ThreadPool alone(1);
      run_mlps(args, grouping, {index, index + 1},
               scratch<float>(grouping.runs[index].places.size() * projected_width(args)), alone);
    });
  } else if (runs > 0) {
    run_mlps(args, grouping, {0, runs}, args.workspace + args.rows * args.top_k * hidden, pool);
  }
  for_each_row(pool, args.rows, args.top_k * hidden, [&](int64_t row) {
    float* __restrict const out = args.out + row * hidden;
    std::fill_n(out, hidden, 0.0f);
    for (int64_t choice = row * args.top_k; choice < (row + 1) * args.top_k; ++choice) {
      if (grouping.places[choice] == Grouping::kElsewhere) continue;
      const float weight = args.weights[choice], *output = args.workspace + grouping.places[choice] * hidden;
      for (int64_t i = 0; i < hidden; ++i) out[i] += weight * output[i];
    }
  });
  return nullptr;
}

Error run(const Tally& args, ThreadPool&) {
  if (!all_within(args.ids, args.num_ids, 0, args.num_counts)) return "tally: an id is outside the counts";
  for (int64_t i = 0; i < args.num_ids; ++i) ++args.counts[args.ids[i]];
  return nullptr;
}

}  // namespace npu
