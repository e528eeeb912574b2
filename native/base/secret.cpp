#include "base/secret.h"

#include <sys/random.h>

#include <bit>

#include "base/error.h"

namespace shoal {

Secret random_secret() {
  Secret secret;
  if (getentropy(secret.data(), sizeof secret) != 0) throw_errno("draw a random secret");
  return secret;
}

uint64_t keyed_hash(const Secret& key, std::span<const uint64_t> words) {
  uint64_t a = key[0] ^ 0x736f6d6570736575, b = key[1] ^ 0x646f72616e646f6d;
  uint64_t c = key[0] ^ 0x6c7967656e657261, d = key[1] ^ 0x7465646279746573;
  auto stir = [&](int rounds) {
    while (rounds-- > 0) {
      a += b, b = std::rotl(b, 13) ^ a, a = std::rotl(a, 32);
      c += d, d = std::rotl(d, 16) ^ c;
      a += d, d = std::rotl(d, 21) ^ a;
      c += b, b = std::rotl(b, 17) ^ c, c = std::rotl(c, 32);
    }
  };
  auto absorb = [&](uint64_t word) {
    d ^= word;
    stir(2);
    a ^= word;
  };
  for (uint64_t word : words) absorb(word);
  absorb(uint64_t{words.size_bytes()} << 56);
  c ^= 0xff;
  stir(4);
  return a ^ b ^ c ^ d;
}

}  // namespace shoal
