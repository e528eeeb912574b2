// Moves a long message straight from the sender's memory to the receiver's, instead of through the ring.
//
// The sender *offers* the message in a SharedCopy, and holds its channel. Once the receive is posted, the
// receiver *accepts* some prefix of the message, which may be all or nothing of it. The receiver reads chunks
// from the front of that prefix. A sender with nothing else to do writes chunks from the back. When the
// receiver *ends* the copy, for whatever reason, the sender passes the rest of the message through the ring.
// So a message always ends with an ordinary frame, and the ring is the fallback for every error.
#pragma once

#include <atomic>

#include "base/cross_memory.h"
#include "base/helpers.h"
#include "link/shm/copy_tuner.h"
#include "link/stream/session.h"

namespace shoal {

// The state of one ring's current offer, in the memory that both sides have mapped.
struct SharedCopy {
  enum class State : uint32_t { ended, offered, accepted };
  // The chunks that neither side has taken.
  struct alignas(8) Unclaimed {
    uint32_t front, back;
  };
  // While a thread copies, these are its id and the part of the other side's memory that it uses.
  struct Copier {
    std::atomic<pid_t> thread;
    iovec remote;
  };
  struct Side {
    CrossMemory memory;
    uint64_t address;             // of its buffer
    std::atomic<bool> has_claim;  // from before it claims a chunk until it has copied that chunk
    std::array<Copier, kMaxThreads> copiers;
  };

  std::atomic<State> state;
  std::atomic<bool> is_withdrawn;  // by the sender
  std::atomic<bool> is_refused;    // for good, by the receiver
  uint64_t size;                   // of the message, and once accepted, of the prefix
  uint64_t chunk_size;
  std::atomic<Unclaimed> unclaimed;
  std::atomic<uint64_t> moved;  // the length of the prefix that has arrived
  Side sender, receiver;
};

// What both sides of a link's single copies need to know.
struct CopyOptions {
  std::optional<CrossMemory> own_memory;  // empty if single copies are off
  bool is_forced = false;
  size_t threads = 1;
};

class CopySender {
 public:
  CopySender(Session& session, SharedCopy& shared, const CopyOptions& options);
  ~CopySender() { withdraw(); }

  // Offers the channel's next message, if that is worthwhile. The caller must then send an `offer` frame.
  bool offer(SessionChannel& channel);
  bool is_active() const { return channel_; }
  bool has_work() const;
  // Follows the receiver, and returns whether anything moved. It writes a chunk only if `may_write`.
  bool advance(bool may_write);
  // Afterwards the receiver does not touch the memory of `send`, which is about to be cancelled.
  void detach(Transfer& send);

 private:
  bool write_chunk();
  void withdraw();

  Session& session_;
  SharedCopy& shared_;
  const CopyOptions options_;
  bool can_write_ = true;
  SessionChannel* channel_ = nullptr;  // the channel that is held
};

class CopyReceiver {
 public:
  CopyReceiver(Session& session, SharedCopy& shared, const CopyOptions& options);
  ~CopyReceiver() { end(); }

  void on_offer(uint64_t channel);
  bool is_active() const { return channel_.has_value(); }
  bool has_work();
  bool advance();
  // Afterwards the sender does not touch the memory of the channel's receives.
  void detach_receives(const SessionChannel& channel);

  CopyTuner tuner;

 private:
  bool accept();
  bool read_chunk();
  void place_up_to(uint64_t moved);
  void end();

  Session& session_;
  SharedCopy& shared_;
  const size_t threads_;
  std::optional<uint64_t> channel_;  // the id of the channel with the offer
};

}  // namespace shoal
