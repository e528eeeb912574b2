// The receiving half of a flow. It stores segments in whatever order they arrive, and hands whole chunks to
// the session in order. A chunk whose receive is posted goes straight into it, and any other into a buffer.
#pragma once

#include <deque>

#include "link/spray/credits.h"
#include "link/stream/session.h"

namespace shoal::spray {

class Receiver {
 public:
  Receiver(Session& session, CreditScheduler& scheduler) : session_(session), scheduler_(scheduler) {}

  void on_data(const Data& data, Time arrival);
  // Delivers the whole chunks, and returns whether there were any. It throws if one is malformed.
  bool deliver();
  // Copies undelivered chunks out of the channel's receives, before one of the receives is cancelled.
  void detach(uint64_t channel);

  bool owes_ack() const { return unsent_ > 0 || account_.needs_ack; }
  Ack take_ack(Time now);

 private:
  struct Chunk {
    Header header;          // with a `unit` of 0 until a segment has come
    uint64_t segments = 0;  // a bit for each segment that has arrived
    std::byte* data = nullptr;
    Buffer own;
    bool is_placed = false;  // whether `data` points into a posted receive, and not into `own`
  };
  struct Arrival {
    uint32_t transmission;
    uint64_t segments;
    Time time;
  };

  // Stores a segment, and returns the set of the chunk's segments that have arrived, or 0 for a bad packet.
  uint64_t place(const Data& data);

  Session& session_;
  CreditScheduler& scheduler_;
  CreditAccount account_;
  uint32_t delivered_ = kFirstNumber;
  std::deque<Chunk> chunks_;      // from `delivered_` on
  std::deque<Arrival> arrivals_;  // the last `unsent_` are in no ack yet
  size_t unsent_ = 0;
};

}  // namespace shoal::spray
