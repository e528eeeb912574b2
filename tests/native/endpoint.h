#pragma once

#include <gtest/gtest.h>

#include "link/fabric/fabric_link.h"
#include "link/shm/shm_link.h"
#include "link/spray/spray_link.h"
#include "reordering_link.h"

namespace shoal {

struct Endpoint {
  explicit Endpoint(const std::string& kind) {
    static unsigned seed = 0;
    if (kind == "shm") {
      auto shm = std::make_unique<ShmLink>();
      address = shm->address();
      link = std::move(shm);
    } else if (kind == "tcp") {
      auto tcp = std::make_unique<TcpLink>();
      address = tcp->listen("127.0.0.1");
      link = std::move(tcp);
    } else if (kind.starts_with("spray")) {
      // The plain one is as on a kernel without GSO and GRO.
      const bool is_plain = kind == "spray_plain";
      auto spray = std::make_unique<SprayLink>();
      address = spray->listen({.ips = {"127.0.0.1"},
                               .paths = 4,
                               .control = is_plain ? spray::Control::credits : spray::Control::swift,
                               .offloads = !is_plain});
      link = std::move(spray);
    } else if (kind.starts_with("fabric")) {
      // Each provider has other rules for registered memory. The basic ones are those of RDMA cards.
      auto fabric = std::make_unique<FabricLink>();
      address = fabric->listen({"127.0.0.1", kind == "fabric_shm" ? "shm" : "tcp", kind == "fabric_basic"});
      link = std::move(fabric);
    } else {
      auto fake = std::make_unique<ReorderingLink>(++seed);
      address = fake->address;
      link = std::move(fake);
    }
  }

  std::unique_ptr<Link> link;
  Address address;
};

inline const auto kEveryLink = testing::Values("shm", "tcp", "spray", "reordering");
inline const auto kNamedAfterLink = [](const auto& test) { return std::string(test.param); };

using Data = std::vector<std::byte>;

inline Data random_bytes(size_t size, unsigned seed) {
  Data data(size);
  for (size_t at = 0; at < size; at += 8) {
    const uint64_t word = mix(seed, at);
    std::memcpy(&data[at], &word, std::min<size_t>(8, size - at));
  }
  return data;
}

}  // namespace shoal
