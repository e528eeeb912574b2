// A chunk that the client moves without the server's help, under leases. It uses the kernel's cross-memory
// copy, or the link's one-sided reads and writes.
#pragma once

#include "base/buffer.h"
#include "p2p/leases.h"

namespace shoal::p2p {

class DirectCopy {
 public:
  static bool is_possible(const Connection& connection, const Job& job, const Chunk& chunk);

  DirectCopy(const Connection& connection, Leases& leases, Job& job, const Chunk& chunk)
      : connection_(connection), leases_(leases), job_(job), chunk_(chunk) {}
  DirectCopy(const DirectCopy&) = delete;
  ~DirectCopy();

  // Returns false while it waits for a lease. Otherwise the copy has started, ended, or failed the job.
  bool start();
  bool is_busy() const;
  bool has_failed() const;

 private:
  void copy(std::span<Leases::Lease* const> leases);
  void post();

  const Connection& connection_;
  Leases& leases_;
  Job& job_;
  const Chunk& chunk_;
  Array<Leases::Lease*> used_;  // for each piece
  Array<Transfer> transfers_;
};

}  // namespace shoal::p2p
