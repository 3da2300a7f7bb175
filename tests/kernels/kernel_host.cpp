// Runs kernel calls that hosted.py sends over a pipe, so that the Python tests also cover builds for
// another architecture or with a sanitizer. Each tensor gets an allocation of exactly its size.
//
// In:  name, buffer count, buffers, argument count, (buffer index or -1, offset or value) pairs.
// Out: error message, buffers. Numbers are eight bytes; byte strings follow their length.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "library.h"

namespace {

constexpr int kThreads = 3;

int64_t read_number() {
  int64_t number = 0;
  std::cin.read(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

std::vector<char> read_bytes() {
  std::vector<char> bytes(read_number());
  std::cin.read(bytes.data(), bytes.size());
  return bytes;
}

void write_bytes(const char* bytes, int64_t size) {
  std::cout.write(reinterpret_cast<const char*>(&size), sizeof(size)).write(bytes, size);
}

// A new program does not inherit its parent's permission. Without AMX the request fails, and none is needed.
void request_amx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  syscall(SYS_arch_prctl, kRequestPermission, kTileData);
#endif
}

}  // namespace

int main() {
  request_amx();
  void* pool = npu_create_pool(kThreads);
  for (std::vector<char> name = read_bytes(); std::cin; name = read_bytes()) {
    std::vector<std::vector<char>> buffers(read_number());
    for (auto& buffer : buffers) buffer = read_bytes();
    const int64_t num_arguments = read_number();
    name.push_back('\0');
    std::vector<int64_t> program{npu_find_kernel(name.data(), num_arguments)};
    if (program[0] < 0) return EXIT_FAILURE;
    for (int64_t i = 0; i < num_arguments; ++i) {
      const int64_t buffer = read_number(), value = read_number();
      program.push_back(buffer < 0 ? value : reinterpret_cast<int64_t>(buffers[buffer].data() + value));
    }
    const char* error = npu_run(pool, reinterpret_cast<const char*>(program.data()), program.size() * 8);
    const std::string message = error ? error : "";
    write_bytes(message.data(), message.size());
    for (const auto& buffer : buffers) write_bytes(buffer.data(), buffer.size());
    std::cout.flush();
  }
  npu_destroy_pool(pool);
}
