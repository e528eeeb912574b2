// Puts segments where they belong, in whatever order they come, and hands whole chunks to the session in
// order. A chunk whose receive is posted goes straight into it. Any other waits in memory of its own.
#pragma once

#include <deque>

#include "link/spray/credits.h"
#include "link/stream/session.h"

namespace shoal::spray {

class Receiver {
 public:
  Receiver(Session& session, Granter& granter) : session_(session), granter_(granter) {}

  void on_data(const Data& data, Time arrival);
  // Whether there was a whole chunk. Throws if one is malformed.
  bool deliver();
  // The channel's receives are about to change, so takes back what it has put into them.
  void let_go_of(uint64_t channel);

  bool owes_ack() const { return unsent_ > 0 || account_.has_news; }
  Ack take_ack(Time now);

 private:
  struct Chunk {
    Header header;  // with a `unit` of 0 until a segment has come
    uint64_t segments = 0;
    std::byte* data = nullptr;
    Buffer own;
    bool is_placed = false;
  };
  struct Arrival {
    uint32_t transmission;
    uint64_t segments;
    Time time;
  };

  // The segments that it then has of the chunk; none if the packet does not fit.
  uint64_t place(const Data& data);

  Session& session_;
  Granter& granter_;
  Account account_;
  uint32_t delivered_ = kFirstNumber;
  std::deque<Chunk> chunks_;      // from `delivered_` on
  std::deque<Arrival> arrivals_;  // the last `unsent_` are in no ack yet
  size_t unsent_ = 0;
};

}  // namespace shoal::spray
