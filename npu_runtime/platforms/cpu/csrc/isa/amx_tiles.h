// AMX's eight tile registers, as two tiles of inputs, two of weights, and the four sums of their products.
//
// A tile of weights is 16 rows of a panel as it is packed: each row has a word for each of 16 outputs, and a
// word holds two bfloat16 or four bytes. A row of sums depends on its own row of inputs alone.
//
// The instructions are in assembly, since GCC's intrinsics do not tell the compiler that they read memory.
#pragma once

#include <cstdint>

namespace npu::isa {

constexpr int kAmxRows = 16, kAmxRowBytes = 64;

// Shapes the calling thread's tiles for as long as it lives. Other libraries on the thread shape them too.
class Tiles {
 public:
  // A tile of inputs has `rows` rows of `depth_bytes`. A tile of sums has `rows` rows of 16 numbers.
  explicit Tiles(int64_t rows, int64_t depth_bytes = kAmxRowBytes) {
    Shapes shapes;
    for (int tile = 0; tile < kCount; ++tile) {
      const bool holds_inputs = tile >= kInputs && tile < kWeights;
      shapes.row_bytes[tile] = holds_inputs ? depth_bytes : kAmxRowBytes;
      shapes.rows[tile] = tile < kWeights ? rows : depth_bytes / sizeof(uint32_t);
    }
    asm volatile("ldtilecfg (%0)" : : "r"(&shapes) : "memory");
  }
  ~Tiles() { asm volatile("tilerelease"); }
  Tiles(const Tiles&) = delete;

  // Strides count bytes. `Row` and `Panel` are 0 or 1.
  template <int Row>
  static void load_inputs(const void* from, int64_t stride = kAmxRowBytes) {
    load<kInputs + Row>(from, stride);
  }

  template <int Panel>
  static void load_weights(const void* from, int64_t stride = kAmxRowBytes) {
    load<kWeights + Panel>(from, stride);
  }

  template <int Row, int Panel>
  static void clear_sums() {
    asm volatile("tilezero %%tmm%c0" : : "i"(sums(Row, Panel)));
  }

  static void clear_all_sums() {
    clear_sums<0, 0>();
    clear_sums<0, 1>();
    clear_sums<1, 0>();
    clear_sums<1, 1>();
  }

  template <int Row, int Panel>
  static void load_sums(const void* from) {
    load<sums(Row, Panel)>(from, kAmxRowBytes);
  }

  template <int Row, int Panel>
  static void store_sums(void* to, int64_t stride = kAmxRowBytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(sums(Row, Panel)) : "memory");
  }

  // The sums are float32.
  template <int Row, int Panel>
  static void add_bfloat16_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(sums(Row, Panel)), "i"(kInputs + Row), "i"(kWeights + Panel));
  }

  // The inputs are signed, the weights unsigned, and the sums int32.
  template <int Row, int Panel>
  static void add_byte_products() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(sums(Row, Panel)), "i"(kInputs + Row), "i"(kWeights + Panel));
  }

 private:
  static constexpr int kInputs = 4, kWeights = 6, kCount = 8;
  static constexpr int sums(int row, int panel) { return 2 * row + panel; }

  struct alignas(64) Shapes {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  template <int Tile>
  static void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  }
};

}  // namespace npu::isa
