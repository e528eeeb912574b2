// The writer and the reader of frames on a TCP socket. Each frame is its header and then its payload.
#pragma once

#include "link/stream/stream_link.h"

namespace shoal {

// Sends many frames in one call, straight from the callers' memory.
class SocketWriter final : public FrameWriter {
 public:
  explicit SocketWriter(Connection& connection) : connection_(connection) {}
  ~SocketWriter() override;

  bool pump_out() override;
  bool has_unsent() const override { return !batch_.empty(); }
  bool blocked() const override { return blocked_; }
  void detach(Transfer& transfer) override;

 private:
  Connection& connection_;
  std::deque<Outgoing> batch_;
  size_t batch_bytes_ = 0;
  size_t written_ = 0;  // the bytes of the batch's first frame that have been sent
  bool blocked_ = false;
};

// Reads long payloads straight into their receives, and all else through a staging buffer.
class SocketReader final : public FrameReader {
 public:
  explicit SocketReader(Connection& connection) : connection_(connection) {}

  bool pump_in() override;
  bool on_readable() override {
    pump_in();
    return !ended_;
  }

 private:
  void parse(ConstBytes bytes);
  Frame cut(size_t size);

  Connection& connection_;
  std::string partial_;  // an incomplete header, or an incomplete payload of a frame without data
  Frame frame_{};        // the current frame; its `size` counts the bytes still to come
  bool in_payload_ = false;
  bool ended_ = false;
};

}  // namespace shoal
