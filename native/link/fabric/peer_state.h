// The fabric link's state for one peer. Each peer has its own endpoint, so that closing it cancels all
// operations with that peer.
//
// Frames are copied into registered slots and sent as numbered messages, since a fabric may reorder. The peer
// acknowledges them, which frees the slots and completes the sends. Not every provider can wake a sleeper,
// and most make progress only while they are polled. So a side that waits for an answer wakes itself by a
// timer, and wakes its peer with a byte on their TCP connection.
#pragma once

#include <map>

#include "link/fabric/domain.h"
#include "link/stream/stream_link.h"

namespace shoal::fabric {

class PeerState final : public FrameWriter, public FrameReader {
 public:
  PeerState(Domain& domain, Connection& connection);
  ~PeerState() override;

  bool pump_out() override;
  bool pump_in() override;
  bool on_readable() override;
  bool has_unsent() const override;
  void detach(Transfer& transfer) override;

  void access(bool is_write, OneSided::Target target, Transfer& transfer);
  bool holds(const Transfer& transfer) const;
  // When the link must poll next. Time() means that it must not sleep at all.
  Time deadline() const;

 private:
  static constexpr size_t kSlotSize = 64 * KiB, kWindow = 8;
  // A control message cannot be split, so a message takes a further frame only if it has this much room.
  static constexpr size_t kMinRoom = sizeof(Frame) + Link::kMaxControlSize;

  struct Header {
    uint64_t token;   // the receiver's, which only the admitted peer knows
    uint64_t number;  // from 1; 0 if it only acknowledges
    uint64_t acknowledged;
  };
  // Each side sends this over TCP first.
  struct Greeting {
    uint64_t token, name_size, rxm_buffer_size;
    char provider[64], name[256];
  };
  struct Message : Operation {
    Bytes memory;
    size_t size = 0;
    bool is_posted = false;
    std::vector<Outgoing> frames;
  };
  struct Access : Operation {
    bool is_write;
    OneSided::Target target;
    Bytes memory;
    Transfer* transfer;
  };

  bool is_ready() const { return greeting_filled_ == sizeof theirs_ && !mismatch_ && !failure_; }
  bool guarded(auto work);
  void on_greeting();
  void report_mismatch() const;
  void fill(Message& message);
  bool post(Message& message, uint64_t number);
  bool send_messages();
  bool post_accesses();
  bool finish_accesses();
  void on_message(ConstBytes message);
  void deliver(ConstBytes frames);
  Duration poll_interval(Time now) const;

  Domain& domain_;
  Connection& connection_;
  Greeting ours_{.token = random_secret()[0]};
  bool has_greeted_ = false;
  Greeting theirs_{};
  size_t greeting_filled_ = 0;
  std::optional<std::string> mismatch_;  // how the two sides' settings of libfabric differ

  std::vector<std::byte> memory_;
  std::unique_ptr<Registration> registration_;
  std::array<Message, kWindow> outgoing_;
  std::array<Message, kWindow + 4> incoming_;
  Message acknowledgement_;
  std::list<Access> posted_, waiting_;
  std::unique_ptr<Endpoint> endpoint_;

  uint64_t filled_ = 0, sent_ = 0, acknowledged_ = 0;  // numbers of messages to the peer
  uint64_t delivered_ = 0, last_ack_sent_ = 0;         // numbers of messages from the peer
  std::map<uint64_t, std::vector<std::byte>> early_;   // messages that have overtaken an earlier one

  Time waiting_since_, last_progress_, last_wake_up_, awake_until_;
  bool had_unsent_ = false;
  // The time and text of a fabric error. It is reported late, because TCP usually reveals an exit first.
  std::optional<std::pair<Time, std::string>> failure_;
};

}  // namespace shoal::fabric
