// Receiver-driven credits, after EQDS (Olteanu et al., NSDI 2022). A sender may send a little unasked; for
// the rest, resends too, the receiver hands out credit to its senders in turn, so that their sum fits its
// link.
//
// EQDS paces credit at the link's speed, which a socket does not know. Here arrivals pace it: the credit that
// is out stays within a `budget`, which grows slowly, and shrinks when a sender reports loss or a queue.
#pragma once

#include "base/list.h"
#include "link/spray/packet.h"
#include "link/spray/round_trip.h"

namespace shoal::spray {

// One sender's standing with a receiver.
struct Account : Listed<Account> {
  uint32_t spent = kFirstNumber, granted = kFirstNumber;
  Time heard;
  bool has_news = false;  // that the sender must be told
};

// Shared by all flows into a process.
class Granter {
 public:
  void on_transmission(Account& account, const Header& header, Time now);
  // Whether any account has news now.
  bool grant(Time now);

 private:
  List<Account, Account> wanting_;  // next first
  double budget_ = 32 * KiB, arrived_since_cut_ = 0;
};

}  // namespace shoal::spray
