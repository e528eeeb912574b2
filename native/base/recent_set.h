// A bounded set of the latest ids. It recognises late messages for a closed group or channel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <unordered_set>

namespace shoal {

class RecentSet {
 public:
  void add(uint64_t id) {
    if (!ids_.insert(id).second) return;
    order_.push_back(id);
    if (order_.size() <= kCapacity) return;
    ids_.erase(order_.front());
    order_.pop_front();
  }
  bool contains(uint64_t id) const { return ids_.contains(id); }

 private:
  static constexpr size_t kCapacity = 4096;
  std::unordered_set<uint64_t> ids_;
  std::deque<uint64_t> order_;
};

}  // namespace shoal
