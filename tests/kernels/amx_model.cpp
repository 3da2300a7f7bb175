// A software model of AMX, after the pseudocode in Intel's manual, for CPUs that lack it.
//
// Each tile instruction raises SIGILL there. The handler decodes and runs it, so the tests cover the very
// library that is shipped. It aborts wherever the hardware would fault.
#include <ucontext.h>

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kTiles = 8, kMostRows = 16, kMostBytes = 64;
enum Prefix { kNone, k66, kF3, kF2 };

struct Tile {
  int rows, bytes;
  uint8_t data[kMostRows][kMostBytes];
};

thread_local Tile tiles[kTiles];

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", what);
  std::abort();
}

Tile& tile(int index) {
  require(index < kTiles && tiles[index].rows > 0, "a tile is not configured");
  require(tiles[index].bytes % 4 == 0, "a tile's rows are not whole words");
  return tiles[index];
}

void configure(const uint8_t* config) {
  require(config[0] == 1, "the palette is not 1");
  for (int byte = 1; byte < 16; ++byte) require(config[byte] == 0, "a reserved byte is set");
  for (int index = 0; index < 16; ++index) {
    const int bytes = config[16 + 2 * index] | config[17 + 2 * index] << 8, rows = config[48 + index];
    require(rows <= kMostRows && bytes <= kMostBytes && !rows == !bytes, "a tile's shape is invalid");
    require(index < kTiles || !rows, "there are only eight tiles");
    if (index < kTiles) tiles[index] = {rows, bytes, {}};
  }
}

template <class T>
T element(const uint8_t* row, int index) {
  T value;
  std::memcpy(&value, row + index * sizeof(T), sizeof(T));
  return value;
}

float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value;
}

float bfloat16(const uint8_t* row, int index) {
  const uint32_t bits = uint32_t{element<uint16_t>(row, index)} << 16;
  return flushed(element<float>(reinterpret_cast<const uint8_t*>(&bits), 0));
}

// The even and the odd products have a sum each.
float add_bfloat16(float sum, const uint8_t* x, const Tile& weights, int column) {
  float halves[2] = {};
  for (int k = 0; k < 2 * weights.rows; ++k) {
    const float weight = bfloat16(weights.data[k / 2], 2 * column + k % 2);
    halves[k % 2] = flushed(std::fma(bfloat16(x, k), weight, halves[k % 2]));
  }
  return flushed(flushed(sum) + flushed(halves[0] + halves[1]));
}

int32_t add_bytes(int32_t sum, const uint8_t* x, const Tile& weights, int column, Prefix prefix) {
  const bool signed_x = prefix == kF2 || prefix == kF3, signed_weights = prefix == kF2 || prefix == k66;
  for (int k = 0; k < 4 * weights.rows; ++k) {
    const uint8_t weight = weights.data[k / 4][4 * column + k % 4];
    sum += (signed_x ? int8_t(x[k]) : x[k]) * (signed_weights ? int8_t(weight) : weight);
  }
  return sum;
}

template <class Sum, class Add>
void multiply(Tile& sums, const Tile& x, const Tile& weights, Add add) {
  require(&sums != &x && &sums != &weights && &x != &weights, "a tile is two operands");
  require(sums.rows == x.rows && sums.bytes == weights.bytes && x.bytes == 4 * weights.rows,
          "the operands' shapes do not match");
  for (int row = 0; row < sums.rows; ++row) {
    for (int column = 0; column < sums.bytes / 4; ++column) {
      const Sum sum = add(element<Sum>(sums.data[row], column), x.data[row], weights, column);
      std::memcpy(sums.data[row] + 4 * column, &sum, sizeof(sum));
    }
  }
}

// A three-byte VEX prefix for the map 0F38, an opcode, and its operands.
struct Instruction {
  Instruction(const uint8_t* code, const greg_t* registers) {
    require(code[0] == 0xc4 && (code[1] & 0x1f) == 2 && !(code[2] & 0x84), "not a tile instruction");
    constexpr int kInEncodingOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                        REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                        REG_R12, REG_R13, REG_R14, REG_R15};
    prefix = static_cast<Prefix>(code[2] & 3);
    opcode = code[3];
    first = code[4] >> 3 & 7;
    second = code[4] & 7;
    third = ~code[2] >> 3 & 15;
    const int mode = code[4] >> 6;
    if (mode == 3) return;
    int base = second;
    if (second == 4) {
      const uint8_t sib = code[length++];
      const int index = (sib >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
      stride = index == 4 ? 0 : registers[kInEncodingOrder[index]] << (sib >> 6);
      base = sib & 7;
    }
    require(mode == 1 || (mode == 0 && base != 5), "the model lacks this form of address");
    address = reinterpret_cast<uint8_t*>(registers[kInEncodingOrder[base | (code[1] & 0x20 ? 0 : 8)]]);
    if (mode == 1) address += static_cast<int8_t>(code[length++]);
  }

  bool is(Prefix wanted_prefix, int wanted_opcode) const {
    return prefix == wanted_prefix && opcode == wanted_opcode;
  }

  Prefix prefix;
  int opcode, first, second, third, length = 5;
  uint8_t* address = nullptr;
  int64_t stride = 0;
};

void run(const Instruction& call) {
  if (call.is(kNone, 0x49)) {  // ldtilecfg, or tilerelease
    std::memset(tiles, 0, sizeof(tiles));
    if (call.address) configure(call.address);
    return;
  }
  Tile& target = tile(call.first);
  if (call.is(kF2, 0x49)) {  // tilezero
    std::memset(target.data, 0, sizeof(target.data));
  } else if (call.is(kF2, 0x4b) || call.is(k66, 0x4b)) {  // tileloadd, tileloaddt1
    for (int row = 0; row < target.rows; ++row) {
      std::memcpy(target.data[row], call.address + row * call.stride, target.bytes);
    }
  } else if (call.is(kF3, 0x4b)) {  // tilestored
    for (int row = 0; row < target.rows; ++row) {
      std::memcpy(call.address + row * call.stride, target.data[row], target.bytes);
    }
  } else if (call.is(kF3, 0x5c)) {  // tdpbf16ps
    multiply<float>(target, tile(call.second), tile(call.third), add_bfloat16);
  } else {  // tdpbssd, tdpbsud, tdpbusd, tdpbuud
    require(call.opcode == 0x5e, "not a tile instruction");
    multiply<int32_t>(target, tile(call.second), tile(call.third),
                      [&](int32_t sum, const uint8_t* x, const Tile& weights, int column) {
                        return add_bytes(sum, x, weights, column, call.prefix);
                      });
  }
}

void handle(int, siginfo_t*, void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction call(reinterpret_cast<const uint8_t*>(registers[REG_RIP]), registers);
  run(call);
  registers[REG_RIP] += call.length;
}

}  // namespace

extern "C" void install_amx_model() {
  struct sigaction action = {};
  action.sa_sigaction = handle;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
