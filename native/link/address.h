#pragma once

#include <array>
#include <cstdint>

#include "base/secret.h"

namespace shoal {

// Raised with every change to what travels between processes, algorithms and their thresholds included.
constexpr uint32_t kProtocolVersion = 4;

// All that is needed to reach a link and be admitted by it. Only links look inside.
struct Address {
  uint64_t id = 0;
  Secret secret{};
  std::array<uint8_t, 16> ip{};
  uint32_t family = 0;
  uint32_t port = 0;

  static Address random() { return {.id = random_secret()[0], .secret = random_secret()}; }
};
static_assert(sizeof(Address) <= 128, "an address must fit NCCL's handle");

}  // namespace shoal
