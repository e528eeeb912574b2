// Registered memory, an agent's own or a peer's.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/clock.h"
#include "base/cross_memory.h"
#include "base/error.h"
#include "device/memory.h"
#include "device/stream.h"
#include "link/link.h"

namespace shoal::p2p {

// Another agent, as its metadata describes it. Each of its workers is a Peer on a link.
struct Remote {
  std::string label;  // for error messages
  std::string link;
  std::vector<Address> workers;
  std::optional<CrossMemory> memory;  // if the kernel lets this process copy to and from it
  std::atomic<bool> is_removed = false;
};

constexpr int kHost = -1;

// A GPU on the direct path, where the core makes the copies.
struct Gpu {
  const device::Device& device;
  std::optional<device::Kernel> copy_blocks;  // It is missing if Triton is.
};

struct Region {
  uint64_t agent = 0;              // the id of the local agent that uses it
  std::shared_ptr<Remote> remote;  // null for the agent's own
  std::string name;
  uint64_t key = 0;  // random, so that only metadata reveals it
  uint64_t address = 0, size = 0;
  int device = kHost;  // or a number that stands for an accelerator
  Writers writers = Writers::none;
  std::shared_ptr<const Gpu> gpu;  // for the agent's own regions on the direct path
  device::Export exported;         // likewise

  // For a peer's region on a GPU: the last local GPU that has mapped it, and the last that could not.
  mutable std::atomic<const device::Device*> mapped_on = nullptr, refused_on = nullptr;
  const Registration* registration = nullptr;  // with a one-sided link, while it is pinned
  std::atomic<size_t> pins = 0;
  std::atomic<bool> is_withdrawn = false;

  std::byte* at(uint64_t offset) const { return reinterpret_cast<std::byte*>(address + offset); }
  std::string label() const { return "region \"" + name + (remote ? "\" of " + remote->label : "\""); }
};

constexpr bool fits(uint64_t offset, uint64_t size, uint64_t whole) {
  return offset <= whole && size <= whole - offset;
}

// Wakes the threads that wait for anything in an agent to change.
class ChangeSignal {
 public:
  void notify_all() {
    if (waiters_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }
    changed_.notify_all();
  }

  // `condition` must read only atomics, because the threads that change them do not hold this lock.
  bool wait(Duration timeout, auto condition) {
    std::unique_lock lock(mutex_);
    ++waiters_;
    const bool holds = changed_.wait_for(lock, timeout, condition);
    --waiters_;
    return holds;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> waiters_ = 0;
};

// The holder of a Pin may touch its region, because deregistration waits for all pins.
class Pin {
 public:
  Pin() = default;
  // The pin is empty if the region has been withdrawn.
  Pin(std::shared_ptr<Region> region, ChangeSignal& changes)
      : region_(std::move(region)), changes_(&changes) {
    ++region_->pins;
    if (region_->is_withdrawn) *this = {};
  }
  Pin(Pin&&) = default;
  Pin& operator=(Pin&& other) noexcept {
    std::swap(region_, other.region_);
    std::swap(changes_, other.changes_);
    return *this;
  }
  ~Pin() {
    if (region_ && --region_->pins == 0 && region_->is_withdrawn) changes_->notify_all();
  }

  Region* get() const { return region_.get(); }

 private:
  std::shared_ptr<Region> region_;
  ChangeSignal* changes_ = nullptr;
};

// The regions that peers may use.
class Registry {
 public:
  void add(const std::shared_ptr<Region>& region) {
    std::lock_guard lock(mutex_);
    by_key_[region->key] = region;
  }

  void withdraw(Region& region) {
    std::lock_guard lock(mutex_);
    region.is_withdrawn = true;
    by_key_.erase(region.key);
  }

  void withdraw_all() {
    std::lock_guard lock(mutex_);
    for (const auto& [key, region] : std::exchange(by_key_, {})) region->is_withdrawn = true;
  }

  Pin pin(uint64_t key, ChangeSignal& changes) {
    std::lock_guard lock(mutex_);
    const auto found = by_key_.find(key);
    return found == by_key_.end() ? Pin() : Pin(found->second, changes);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Region>> by_key_;
};

}  // namespace shoal::p2p
