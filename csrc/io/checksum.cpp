#include "io/checksum.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define WITH_CRC_INSTRUCTIONS __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_CRC_INSTRUCTIONS __attribute__((target("+crc")))
#endif

namespace offload {
namespace {

// Polynomials are bit-reflected throughout: the top bit is x^0.
constexpr uint32_t kPolynomial = 0x82F63B78;

constexpr uint32_t times_x(uint32_t value) { return (value >> 1) ^ (value & 1 ? kPolynomial : 0); }

// kTables[n][b] is the effect of byte b followed by n zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = times_x(value);
      table[byte] = value;
    }
  }
  return tables;
}();

uint32_t extend_portable(uint32_t crc, const std::byte* data, size_t length) {
  for (; length >= 8; data += 8, length -= 8) {
    uint32_t next = 0;
    for (int i = 0; i < 8; ++i) {
      const uint32_t carried = i < 4 ? crc >> (8 * i) : 0;
      next ^= kTables[7 - i][(std::to_integer<uint32_t>(data[i]) ^ carried) & 0xFF];
    }
    crc = next;
  }
  for (; length > 0; ++data, --length) {
    crc = (crc >> 8) ^ kTables[0][(crc ^ std::to_integer<uint32_t>(*data)) & 0xFF];
  }
  return crc;
}

#ifdef WITH_CRC_INSTRUCTIONS

constexpr uint32_t multiply(uint32_t left, uint32_t right) {
  uint32_t product = 0;
  for (; left != 0; left <<= 1, right = times_x(right)) {
    if (left & 0x80000000) product ^= right;
  }
  return product;
}

constexpr size_t kCacheLine = 64;

// Moves a CRC past `kBytes` bytes, which is to multiply it by x^(8 * kBytes). `kBytes` is a power of two.
template <size_t kBytes>
uint32_t moved_past(uint32_t crc) {
  static constexpr auto kProducts = [] {
    uint32_t power = 0x80000000 >> 8;
    for (size_t bytes = 1; bytes < kBytes; bytes *= 2) power = multiply(power, power);
    std::array<std::array<uint32_t, 256>, 4> products{};
    for (int place = 0; place < 4; ++place) {
      for (uint32_t byte = 0; byte < 256; ++byte) products[place][byte] = multiply(byte << 8 * place, power);
    }
    return products;
  }();
  uint32_t product = 0;
  for (int place = 0; place < 4; ++place) product ^= kProducts[place][(crc >> 8 * place) & 0xFF];
  return product;
}

// Extends the CRC by eight bytes.
WITH_CRC_INSTRUCTIONS inline uint64_t extend_by_word(uint64_t crc, const std::byte* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
#if defined(__x86_64__)
  return _mm_crc32_u64(crc, word);
#else
  return __crc32cd(crc, word);
#endif
}

// The instruction takes up to three cycles but can start on every one, so three lanes run side by side.
// Leaves `data` and `length` at what is too short to fill them.
template <size_t kLane>
WITH_CRC_INSTRUCTIONS uint32_t extend_by_lanes(uint32_t crc, const std::byte*& data, size_t& length) {
  for (; length >= 3 * kLane; data += 3 * kLane, length -= 3 * kLane) {
    uint64_t first = crc, second = 0, third = 0;
    // The bytes are seldom in the cache, and the processor's own prefetcher stops at every page.
    const std::byte* next = length >= 6 * kLane ? data + 3 * kLane : data;
    for (size_t line = 0; line < kLane; line += kCacheLine) {
      for (size_t lane = 0; lane < 3; ++lane) __builtin_prefetch(next + lane * kLane + line);
#pragma GCC unroll 8
      for (size_t i = line; i < line + kCacheLine; i += 8) {
        first = extend_by_word(first, data + i);
        second = extend_by_word(second, data + kLane + i);
        third = extend_by_word(third, data + 2 * kLane + i);
      }
    }
    crc = moved_past<kLane>(moved_past<kLane>(first) ^ second) ^ third;
  }
  return crc;
}

WITH_CRC_INSTRUCTIONS uint32_t extend_hardware(uint32_t crc, const std::byte* data, size_t length) {
  crc = extend_by_lanes<16 << 10>(crc, data, length);
  crc = extend_by_lanes<256>(crc, data, length);  // A second run checks dozens of tensors of a few KiB.
  for (; length >= 8; data += 8, length -= 8) crc = extend_by_word(crc, data);
  return extend_portable(crc, data, length);
}

#endif

}  // namespace

bool has_hardware_crc32c() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("sse4.2");
#elif defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_CRC32;
#else
  return false;
#endif
}

uint32_t crc32c_portable(const std::byte* data, size_t length) { return ~extend_portable(~0u, data, length); }

uint32_t extend_crc32c(uint32_t crc, const std::byte* data, size_t length) {
#ifdef WITH_CRC_INSTRUCTIONS
  if (has_hardware_crc32c()) return ~extend_hardware(~crc, data, length);
#endif
  return ~extend_portable(~crc, data, length);
}

uint32_t crc32c(const std::byte* data, size_t length) { return extend_crc32c(0, data, length); }

}  // namespace offload
