// Cuts products into tasks.
#include "product.h"

#include <utility>

#include "float_product.h"
#include "int8_product.h"

namespace npu {
namespace {

constexpr int64_t kStripsPerTask = 4;

template <class Body>
void with_kernel(Element element, Body body) {
#ifdef NPU_DOTS_BFLOAT16
  if (element == Element::kRoundingBFloat16)
    return body(FloatProduct<BFloat16, BFloat16>(), sizeof(BFloat16));
#endif
  with_element_type(element, [&](auto weight) {
    using T = decltype(weight);
    body(std::conditional_t<std::is_same_v<T, int8_t>, Int8Product, FloatProduct<T>>(), sizeof(T));
  });
}

// How one product is cut. Its tasks take the strips of one block of rows, then those of the next.
struct Split {
  int64_t first_task, row_blocks, strip_panels, strips, strip_blocks;
};

template <class Kernel>
Split split_of(const Product& product, int64_t first_task, int64_t wanted_tasks) {
  const int64_t row_blocks = ceil_div(product.rows, Kernel::kBlockRows),
                wanted = ceil_div(wanted_tasks, std::max<int64_t>(row_blocks, 1));
  const int64_t panels = ceil_div(product.weight.out_features, kLanes);
  const int64_t strip_panels = Kernel::strip_panels(product.rows, panels / wanted);
  const int64_t strips = ceil_div(panels, strip_panels);
  return {first_task, row_blocks, strip_panels, strips,
          ceil_div(strips, std::clamp<int64_t>(strips / wanted, 1, kStripsPerTask))};
}

// Numbers the tasks of all calls, so that a thread can tell whose inputs it holds.
std::atomic<int64_t> tasks_so_far{0};

// A thread prepares a block of rows for itself, in its own cache, and keeps it for the tasks that follow.
template <class Kernel>
const typename Kernel::InputGroup* inputs_of(const Product& product, Range rows, int64_t block_number) {
  thread_local int64_t held = -1;
  auto* const inputs =
      scratch<typename Kernel::InputGroup>(rows.size() * ceil_div(product.weight.in_features, kGroup));
  if (std::exchange(held, block_number) != block_number) Kernel::prepare(inputs, product, rows);
  return inputs;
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
    const Block block{
        {tiles.begin * Kernel::kTileRows, std::min(tiles.end * Kernel::kTileRows, product.rows)},
        part_of(split->strips, split->strip_blocks, strip_block),
        split->strip_panels,
        split->strips};
    Kernel::run(inputs_of<Kernel>(product, block.rows, first_number + task - strip_block), product, block);
  });
}

}  // namespace

void multiply(const Product* products, int64_t count, ThreadPool& pool) {
  with_kernel(products->weight.element,
              [&](auto kernel, int64_t) { multiply_with<decltype(kernel)>(products, count, pool); });
}

int64_t product_scratch_bytes(int64_t in_features) {
  using Widest = FloatProduct<float>;
  return Widest::kBlockRows * ceil_div(in_features, kGroup) * sizeof(Widest::InputGroup);
}

Streams streams_of(const Product& product, const ThreadPool& pool) {
  Streams streams{};
  with_kernel(product.weight.element, [&](auto kernel, int64_t weight_bytes) {
    const Split split = split_of<decltype(kernel)>(product, 0, pool.threads() * kTasksPerThread);
    const int64_t panel_bytes = round_up(product.weight.in_features, kGroup) * kLanes * weight_bytes;
    streams = {product.weight.panels, split.strip_panels, split.strips * panel_bytes, split.strip_blocks};
  });
  return streams;
}

PackedWeight matrix_of(const PackedWeight& stack, int64_t index) {
  const int64_t elements = round_up(stack.out_features, kPaddedOutputs) * round_up(stack.in_features, kGroup);
  PackedWeight matrix = stack;
  with_element_type(stack.element, [&](auto element) {
    matrix.panels = static_cast<const decltype(element)*>(stack.panels) + index * elements;
  });
  if (stack.scales) matrix.scales += index * stack.out_features;
  return matrix;
}

}  // namespace npu
