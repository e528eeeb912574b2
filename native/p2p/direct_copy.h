// A chunk that the client moves without the server's help, under leases. It uses the kernel's cross-memory
// copy, the link's one-sided reads and writes, or a GPU that has mapped the server's GPU memory.
#pragma once

#include "base/buffer.h"
#include "p2p/device_copy.h"
#include "p2p/leases.h"

namespace shoal::p2p {

class DirectCopy {
 public:
  static bool is_possible(const Connection& connection, const Job& job, const Chunk& chunk);

  DirectCopy(const Connection& connection, Leases& leases, DeviceQueues& queues, Job& job, const Chunk& chunk)
      : connection_(connection), leases_(leases), queues_(queues), job_(job), chunk_(chunk) {}
  DirectCopy(const DirectCopy&) = delete;
  ~DirectCopy();

  // Returns false while it waits for a lease. Otherwise the copy has started, ended, or failed the job.
  bool start();
  // Whether start() has found that the GPU cannot map the peer's memory, so that the chunk must be staged.
  bool is_refused() const { return is_refused_; }
  bool is_busy();
  // Fails the job if the copy has failed.
  void finish();

 private:
  void copy(std::span<Leases::Lease* const> leases);
  void post();
  void copy_on_gpu(const Gpu& gpu);

  const Connection& connection_;
  Leases& leases_;
  DeviceQueues& queues_;
  Job& job_;
  const Chunk& chunk_;
  Array<Leases::Lease*> used_;  // for each piece
  Array<Transfer> transfers_;
  std::optional<DeviceCopy> on_gpu_;
  bool is_refused_ = false;
};

}  // namespace shoal::p2p
