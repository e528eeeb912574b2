// A client's leases: the peer's word that a region stays as it is until the lease is given back.
#pragma once

#include "p2p/protocol.h"

namespace shoal::p2p {

class Leases {
 public:
  struct Lease {
    enum class State : uint8_t { asked, held, recalled, gone } state = State::asked;
    Grant grant{};
    size_t users = 0;
    bool was_used = true;
  };

  explicit Leases(const Line& line) : line_(line) {}

  // One that is not known is asked for, by the next tend().
  Lease& find(uint64_t key);
  void on_grant(Header header, std::string_view note);
  void on_recall(Header header, std::string_view note);
  // Asks for leases, and gives back those that were recalled or have lain idle.
  bool tend();

  bool empty() const { return by_key_.empty(); }
  Time next_sweep() const { return empty() ? Time::max() : next_sweep_; }

 private:
  const Line& line_;
  std::unordered_map<uint64_t, Lease> by_key_;
  std::vector<uint64_t> wanted_, recalled_;
  Time next_sweep_;
};

}  // namespace shoal::p2p
