// A chunk that the client moves by itself, under leases: by the kernel's copy, or by the link's reads and
// writes.
#pragma once

#include "base/buffer.h"
#include "p2p/leases.h"

namespace shoal::p2p {

class Direct {
 public:
  static bool is_possible(const Line& line, const Job& job, const Chunk& chunk);

  Direct(const Line& line, Leases& leases, Job& job, const Chunk& chunk)
      : line_(line), leases_(leases), job_(job), chunk_(chunk) {}
  Direct(const Direct&) = delete;
  ~Direct();

  // False while a lease is awaited. Else the chunk is on its way, has arrived, or has failed the job.
  bool start();
  bool is_busy() const;
  bool has_failed() const;

 private:
  void copy(std::span<Leases::Lease* const> leases);
  void post();

  const Line& line_;
  Leases& leases_;
  Job& job_;
  const Chunk& chunk_;
  Array<Leases::Lease*> used_;  // for each piece
  Array<Transfer> transfers_;
};

}  // namespace shoal::p2p
