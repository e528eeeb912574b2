// Frames over a byte stream: each is its header and then its payload.
#pragma once

#include "link/stream/stream_link.h"

namespace shoal {

// Sends many frames in one call, straight from the callers' memory.
class SocketWriter final : public Outlet {
 public:
  explicit SocketWriter(Connection& connection) : connection_(connection) {}
  ~SocketWriter() override;

  bool pump() override;
  bool holding() const override { return !batch_.empty(); }
  bool blocked() const override { return blocked_; }
  void let_go_of(Transfer& transfer) override;

 private:
  Connection& connection_;
  std::deque<Outgoing> batch_;
  size_t batch_bytes_ = 0;
  size_t written_ = 0;  // of the batch's first frame
  bool blocked_ = false;
};

// Reads long payloads straight into their receives, and all else through a staging buffer.
class SocketReader final : public Inlet {
 public:
  explicit SocketReader(Connection& connection) : connection_(connection) {}

  bool pump() override;
  bool on_readable() override {
    pump();
    return !ended_;
  }

 private:
  void parse(ConstBytes bytes);
  Frame cut(size_t size);

  Connection& connection_;
  std::string partial_;  // an incomplete header, or the incomplete payload of a note or credit
  Frame frame_{};        // its size counts down
  bool in_payload_ = false;
  bool ended_ = false;
};

}  // namespace shoal
