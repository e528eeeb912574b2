// Receiver-driven credits, after EQDS (Olteanu et al., NSDI 2022). A sender may send a few bytes without
// credit. For all other bytes, including resends, the receiver grants credit to its senders in turn, so that
// together they do not exceed its bandwidth.
//
// EQDS paces credit at the network's speed, which a socket does not know. Here arrivals pace it: the
// outstanding credit stays within a `budget`, which grows slowly, and shrinks when a sender reports
// congestion.
#pragma once

#include "base/list.h"
#include "link/spray/packet.h"
#include "link/spray/round_trip.h"

namespace shoal::spray {

// The credit that a receiver has granted to one sender.
struct CreditAccount : Listed<CreditAccount> {
  uint32_t spent = kFirstNumber, granted = kFirstNumber;
  Time heard;
  bool needs_ack = false;
};

// One scheduler serves all flows into a link.
class CreditScheduler {
 public:
  void on_transmission(CreditAccount& account, const Header& header, Time now);
  // Grants what the budget allows, and returns whether that was anything.
  bool grant(Time now);

 private:
  List<CreditAccount> wanting_;  // in the order of their turns
  double budget_ = 32 * KiB, arrived_since_cut_ = 0;
};

}  // namespace shoal::spray
