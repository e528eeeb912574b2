// A client's leases. A lease is the peer's promise to keep a region registered until the lease is returned.
#pragma once

#include <map>

#include "p2p/protocol.h"

namespace shoal::p2p {

class Leases {
 public:
  struct Lease {
    enum class State : uint8_t { asked, held, recalled, gone } state = State::asked;
    Grant grant{};
    size_t users = 0;
    bool was_used = true;                                      // since the last sweep for idle leases
    std::map<const device::Device*, device::Memory> mappings;  // of a region on a GPU
  };

  explicit Leases(const Connection& connection) : connection_(connection) {}

  // If the lease is not known yet, the next update() asks for it.
  Lease& find(uint64_t key);
  void on_grant(Header header, std::string_view message);
  void on_recall(Header header, std::string_view message);
  // Asks for new leases, and gives back those that were recalled or have been idle.
  bool update();

  bool empty() const { return by_key_.empty(); }
  Time next_sweep() const { return empty() ? Time::max() : next_sweep_; }

 private:
  const Connection& connection_;
  std::unordered_map<uint64_t, Lease> by_key_;
  std::vector<uint64_t> wanted_, recalled_;
  Time next_sweep_;
};

}  // namespace shoal::p2p
