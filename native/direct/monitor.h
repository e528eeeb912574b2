// The host's side of a kernel's waits. A kernel has no clock and no connections, so it reads both from a page
// of pinned memory, and writes there why it has given up. The monitor turns that into the group's failure.
#pragma once

#include "device/memory.h"
#include "engine/engine.h"

namespace shoal::direct {

// src/shoal/device/_protocol.py has the same layout. A bit in a mask stands for a rank of this host.
struct Status {
  enum Fault : uint64_t { none, mismatch, timeout, gone, bad_expert, overflow, not_dispatched };

  std::atomic<uint64_t> clock;  // in milliseconds; it stands still while the process is stopped
  std::atomic<uint64_t> gone_mask;
  std::atomic<Fault> fault;  // A kernel sets this after the fields below.
  uint64_t culprits;         // a mask in a collective, and one rank of the group in an expert dispatch
  Signature ours, theirs;
  uint64_t limit;  // the timeout that has run out
};

class Monitor final : private GroupObserver {
 public:
  // `describe` turns a kernel's fault into an error. It runs under the engine's lock.
  using Describe = std::function<Error(const Status&)>;
  Monitor(Engine& engine, Group& group, const device::Device& device, Describe describe);
  Monitor(const Monitor&) = delete;
  ~Monitor();

  device::Address address() const { return page_.address; }
  bool has_fault() const { return status_.fault != Status::none; }
  // The error for a kernel that has stopped waiting for that member, or for a rank of another host if it is
  // -1.
  Error departure(int member, const std::string& activity) const;
  // From now on, a fault fails the group. Before that, it only fails the self-check.
  void arm() { is_armed_ = true; }
  void disarm() { is_armed_ = false; }
  // The replay of a graph cannot raise, so from now on a fault is also printed.
  void note_capture() { should_print_ = true; }
  // Throws if a kernel or the group has failed.
  void check();
  // Makes every kernel that waits give up.
  void stop_kernels() { status_.gone_mask = ~uint64_t{0}; }
  // Whether that member of the host has exited or closed the group.
  bool is_gone(int member) const { return gone_mask_ >> member & 1; }

 private:
  struct Ticker;

  void report();
  void on_gone(int rank, const std::string& reason) override;
  void on_failure() override;
  void before_submit() override;

  Engine& engine_;
  Group& group_;
  const Describe describe_;
  const device::Memory page_;
  Status& status_;
  std::vector<std::string> reasons_;  // why each member is gone
  std::atomic<uint64_t> gone_mask_ = 0;
  std::atomic<bool> is_armed_ = false, has_failed_ = false, should_print_ = false;
};

}  // namespace shoal::direct
