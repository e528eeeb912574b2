#include "p2p/leases.h"

namespace shoal::p2p {
namespace {

// Idle leases are given back, because a holder that is stopped or cut off would block deregistration. But
// a GPU's memory takes long to map, so its lease is kept.
constexpr Duration kSweepInterval = 1s;

using enum Leases::Lease::State;

}  // namespace

Leases::Lease& Leases::find(uint64_t key) {
  if (empty()) next_sweep_ = Clock::now() + kSweepInterval;
  const auto [found, is_new] = by_key_.try_emplace(key);
  if (is_new) wanted_.push_back(key);
  found->second.was_used = true;
  return found->second;
}

void Leases::on_grant(Header header, std::string_view message) {
  while (header.count-- > 0) {
    const auto grant = take<Grant>(message);
    const auto found = by_key_.find(grant.key);
    if (found == by_key_.end() || found->second.state != asked) reject_message();
    found->second = {grant.is_granted ? held : gone, grant};
  }
}

void Leases::on_recall(Header header, std::string_view message) {
  while (header.count-- > 0) {
    const auto found = by_key_.find(take<uint64_t>(message));
    if (found == by_key_.end() || found->second.state != held) continue;
    found->second.state = recalled;
    recalled_.push_back(found->first);
  }
}

bool Leases::update() {
  if (empty()) return false;
  std::vector<uint64_t> released;
  std::erase_if(recalled_, [&](uint64_t key) {
    Lease& lease = by_key_.at(key);
    if (lease.users > 0) return false;
    lease.state = gone;
    lease.mappings.clear();  // The peer may free its memory once it has the lease back.
    released.push_back(key);
    return true;
  });
  if (const Time now = Clock::now(); now >= next_sweep_) {
    next_sweep_ = now + kSweepInterval;
    for (auto next = by_key_.begin(); next != by_key_.end();) {
      auto& [key, lease] = *next;
      const bool stays = std::exchange(lease.was_used, false) || lease.users > 0 || lease.state == asked ||
                         !lease.mappings.empty();
      if (!stays && lease.state == held) released.push_back(key);
      next = stays ? std::next(next) : by_key_.erase(next);
    }
  }
  connection_.send_each(Kind::release, released);
  connection_.send_each(Kind::lease, wanted_);
  return !std::exchange(wanted_, {}).empty() || !released.empty();
}

}  // namespace shoal::p2p
