// Cuts products into tasks.
#include "product.h"

#include <utility>

#include "activation.h"
#include "float_product.h"
#include "integer_product.h"
#ifdef NPU_HAS_TILES
#include "amx_float_product.h"
#include "amx_integer_product.h"
#endif

namespace npu {
namespace {

constexpr int64_t kRowsAhead = 8;

template <class Body>
void with_kernel(Element element, Body body) {
#ifdef NPU_HAS_TILES
  if (element == Element::kInt8) return body(AmxIntegerProduct<false>());
  if (element == Element::kInt4) return body(AmxIntegerProduct<true>());
  if (element == Element::kRoundingBFloat16) return body(AmxFloatProduct());
#else
  if (element == Element::kInt8) return body(IntegerProduct<false>());
  if (element == Element::kInt4) return body(IntegerProduct<true>());
#ifdef NPU_DOTS_BFLOAT16
  if (element == Element::kRoundingBFloat16) return body(FloatProduct<BFloat16, BFloat16>());
#endif
#endif
  with_float_type(element, [&](auto weight) { body(FloatProduct<decltype(weight)>()); });
}

int64_t panel_bytes(const PackedWeight& weight) {
  if (is_integer(weight.element)) return IntegerPanel(weight).bytes;
  if (weight.raw_highs) return CompactPanel(weight.depth).bytes;
  return weight.depth * kLanes * (weight.element == Element::kFloat ? sizeof(float) : sizeof(Half));
}

// How one product is cut. Its tasks take the strips of one block of rows, then those of the next.
struct Split {
  int64_t first_task, row_blocks, strip_panels, strips, strip_blocks;
};

template <class Kernel>
Split split_of(const Product& product, int64_t first_task, int64_t wanted_tasks) {
  const int64_t row_blocks = ceil_div(product.rows, Kernel::block_rows(product.weight)),
                wanted = ceil_div(wanted_tasks, std::max<int64_t>(row_blocks, 1));
  const int64_t panels = ceil_div(product.weight.out_features, kLanes);
  const int64_t strip_panels = Kernel::strip_panels(product.rows, panels / wanted);
  const int64_t strips = ceil_div(panels, std::max<int64_t>(strip_panels, product.is_gated ? 2 : 1));
  return {first_task, row_blocks, strip_panels, strips,
          ceil_div(strips, std::clamp<int64_t>(strips / wanted, 1, Kernel::kStripsPerTask))};
}

// Numbers the tasks of all calls, so that a thread can tell whose inputs it holds.
std::atomic<int64_t> tasks_so_far{0};

enum class InputByte : char {};

// A thread prepares a block of rows for itself, in its own cache, and keeps it for the tasks that follow.
template <class Kernel>
const void* inputs_of(const Product& product, Range rows, int64_t block_number) {
  thread_local int64_t held = -1;
  void* const inputs = scratch<InputByte>(Kernel::input_bytes(product.weight, rows.size()));
  if (std::exchange(held, block_number) != block_number) Kernel::prepare(inputs, product, rows);
  return inputs;
}

// The first half of a strip's panels are gates, and the second half what they gate. They stay in the cache.
template <class Kernel>
void run_gated(const void* inputs, const Product& product, Block block) {
  struct Projected : Vec {};
  const Range strips = block.strips;
  const int64_t pairs = std::max<int64_t>(block.panels / 2, 1), half = pairs * strips.size();
  // The odd stride spreads a column over the cache's sets.
  const int64_t stride = 2 * half + 1;
  Vec* const projected = scratch<Projected>(block.rows.size() * stride);
  const Block gated = block;
  block.out = {reinterpret_cast<float*>(projected), stride * kLanes, strips.size() * kLanes};
  Kernel::run(inputs, product, block);
  if (block.panels == 1) {
    block.strips = {strips.begin + block.spacing, strips.end + block.spacing};
    block.out.start += half * kLanes;
    Kernel::run(inputs, product, block);
  }
  with_activation(product.activation, [&](auto activate) {
    for (int64_t row = block.rows.begin; row < block.rows.end; ++row) {
      const Vec* gate = projected + (row - block.rows.begin) * stride;
      for (int64_t pair = 0; pair < pairs; ++pair) {
        float* to = gated.output(row, strips.begin, pair);
        for (int64_t strip = 0; strip < strips.size(); ++strip, ++gate, to += kLanes) {
          prefetch(to, kRowsAhead * product.out_stride * sizeof(float));
          store(to, activate(*gate, gate[half]));
        }
      }
    }
  });
}

// The block's outputs are still in the cache.
void apply_gelu(const Product& product, const Block& block) {
  for (int64_t index = 0; index < block.panels; ++index) {
    const int64_t first = block.panel(block.strips.begin, index) * kLanes;
    const int64_t width = std::min(block.strips.size() * kLanes, product.weight.out_features - first);
    for (int64_t row = block.rows.begin; width > 0 && row < block.rows.end; ++row) {
      float* const outputs = block.output(row, block.strips.begin, index);
      store_gelu(outputs, outputs, width, product.gelu);
    }
  }
}

template <class Kernel>
void multiply_with(const Product* products, int64_t count, ThreadPool& pool) {
  Split* const splits = scratch<Split>(count);
  int64_t tasks = 0;
  for (int64_t i = 0; i < count; ++i) {
    splits[i] = split_of<Kernel>(products[i], tasks, ceil_div(pool.threads() * kTasksPerThread, count));
    tasks += splits[i].row_blocks * splits[i].strip_blocks;
  }
  const int64_t first_number = tasks_so_far.fetch_add(tasks, std::memory_order_relaxed);
  pool.parallel_for(tasks, [&](int64_t task) {
    const auto begun = [task](const Split& each) { return each.first_task <= task; };
    const Split* split = std::partition_point(splits, splits + count, begun) - 1;
    const Product& product = products[split - splits];
    const int64_t own = task - split->first_task, strip_block = own % split->strip_blocks;
    const Range tiles =
        part_of(ceil_div(product.rows, Kernel::kTileRows), split->row_blocks, own / split->strip_blocks);
    const Range rows{tiles.begin * Kernel::kTileRows, std::min(tiles.end * Kernel::kTileRows, product.rows)};
    const Range strips = part_of(split->strips, split->strip_blocks, strip_block);
    float* const out = product.out + rows.begin * product.out_stride + strips.begin * kLanes;
    const Block block{
        rows, strips, split->strip_panels, split->strips, {out, product.out_stride, split->strips * kLanes}};
    const void* const inputs = inputs_of<Kernel>(product, rows, first_number + task - strip_block);
    product.is_gated ? run_gated<Kernel>(inputs, product, block) : Kernel::run(inputs, product, block);
    if (product.gelu != GeluKind::kNone) apply_gelu(product, block);
  });
}

}  // namespace

void multiply(const Product* products, int64_t count, ThreadPool& pool) {
  with_kernel(products->weight.element,
              [&](auto kernel) { multiply_with<decltype(kernel)>(products, count, pool); });
}

int64_t product_scratch_bytes(int64_t in_features) {
  // A block of inputs takes at most 256 rows of bfloat16, and the experts keep 192 rows of their inner
  // features. The rest is for sums, and for outputs that wait for their gates.
  constexpr int64_t kBytesPerInput = 256 * sizeof(BFloat16) + 192 * sizeof(float);
  return round_up(in_features, kGroup) * kBytesPerInput + 2 * kInputBlockBytes;
}

Streams streams_of(const Product& product, const ThreadPool& pool) {
  Streams streams{};
  with_kernel(product.weight.element, [&](auto kernel) {
    const Split split = split_of<decltype(kernel)>(product, 0, pool.threads() * kTasksPerThread);
    streams = {product.weight.panels, split.strip_panels, split.strips * panel_bytes(product.weight),
               split.strip_blocks};
  });
  return streams;
}

PackedWeight matrix_of(const PackedWeight& stack, int64_t index) {
  const int64_t panels = round_up(stack.out_features, kPaddedOutputs) / kLanes;
  PackedWeight matrix = stack;
  matrix.panels = static_cast<const char*>(stack.panels) + index * panels * panel_bytes(stack);
  if (stack.order) matrix.order += index * stack.depth;
  if (stack.input_scales) matrix.input_scales += index * stack.depth;
  return matrix;
}

}  // namespace npu
