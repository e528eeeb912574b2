// The writing and the reading end of a Ring.
//
// An end that wants to sleep raises its flag and looks once more. The other end looks at the flag after it
// has done its part, and if it is up, sends a byte over the socket that the ring was handed over on.
#pragma once

#include "link/shm/ring.h"
#include "link/shm/store_tuner.h"
#include "link/stream/stream_link.h"

namespace shoal {

class RingWriter final : public Outlet {
 public:
  RingWriter(Connection& connection, size_t capacity);

  int attachment() const override { return memory_.number(); }
  bool pump() override;

  // Where the payload of the next frame goes; nowhere if the ring is full.
  Slot reserve(size_t size);
  void publish(Frame frame);

  bool prepare_sleep();
  void end_sleep();

 private:
  bool has_headroom();

  Connection& connection_;
  Descriptor memory_;
  Ring ring_;
  StoreTuner tuner_;
  uint64_t head_ = 0;
  uint64_t known_tail_ = 0;
  uint64_t announced_ = 0;  // the head when the reader's flag was last looked at
  uint64_t nudged_ = 0;     // the head when the reader was last woken to make room
  bool flag_up_ = false;
};

class RingReader final : public Inlet, private Lender {
 public:
  RingReader(Connection& connection, const Descriptor& memory) : connection_(connection), ring_(memory) {}
  ~RingReader() override;

  bool pump() override;
  bool on_readable() override;

  bool prepare_sleep(bool expecting);
  void end_sleep();

 private:
  struct Held : Piece, Listed<Held> {
    uint64_t position;
  };

  std::unique_ptr<Piece> lend() override;
  uint64_t oldest_needed() const { return held_.empty() ? head_ : held_.front().position; }
  void move_out_oldest();
  void free_room();

  Connection& connection_;
  Ring ring_;
  uint64_t head_ = 0;
  uint64_t tail_ = 0;
  List<Held, Held> held_;
  bool flag_up_ = false;
};

}  // namespace shoal
