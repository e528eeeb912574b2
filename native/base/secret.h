// The random secrets and the keyed hash with which connections are authenticated.
#pragma once

#include <array>

#include "base/bytes.h"

namespace shoal {

using Secret = std::array<uint64_t, 2>;

Secret random_secret();

// SipHash-2-4 (Aumasson and Bernstein, 2012) of whole 64-bit words.
uint64_t keyed_hash(const Secret& key, std::span<const uint64_t> words);

}  // namespace shoal
