// Channels, matching and credits between two processes, over anything that carries frames in order. A session
// does no I/O: it is handed the frames that have arrived, and asked for the next one to send.
//
// A channel's `cost` is the bytes sent on it so far, plus a fixed charge for each message, so that empty
// messages are bounded too. The receiver lets the cost run one `window` past the receives that it has posted.
// A frame that arrives before its receive waits in the `backlog`.
#pragma once

#include <deque>
#include <unordered_map>

#include "base/recent_set.h"
#include "link/stream/frame.h"

namespace shoal {

struct ReceivedFrame : Loan, Listed<ReceivedFrame> {
  // Copies the data into the frame's own storage.
  void own();

  FrameKind kind = FrameKind::last;
  Buffer storage;
};

// A reader that can leave a frame's payload in its own memory, instead of having it copied.
class Lender {
 public:
  virtual std::unique_ptr<ReceivedFrame> lend() = 0;

 protected:
  ~Lender() = default;
};

class Session;

struct SessionChannel final : Channel, Listed<SessionChannel> {
  SessionChannel(Session& session, uint64_t id, size_t window)
      : session(session), id(id), send_limit(window), granted(window) {}
  ~SessionChannel();

  Session& session;
  const uint64_t id;

  List<Transfer, Transfer> sends;
  uint32_t sent_messages = 0, received_messages = 0;  // counted at their last frames
  uint64_t sent_cost = 0;
  uint64_t send_limit;

  List<Transfer, Transfer> receives;
  List<ReceivedFrame, ReceivedFrame> backlog;  // owned
  uint64_t received_cost = 0;
  uint64_t posted_cost = 0;
  uint64_t granted;
  bool discarding = false;  // the rest of a message whose receive was cancelled
  bool half_closed = false;
};

class Session : public Peer {
 public:
  // A `loopback` session connects a link with itself, so one object is both sides of each channel.
  Session(size_t window, bool loopback) : window_(window), loopback_(loopback) {}

  SessionChannel& open(uint64_t id);
  // The channel's transfers must have ended.
  void close(SessionChannel& channel);
  void send(SessionChannel& channel, Transfer& transfer);
  void receive(SessionChannel& channel, Transfer& transfer);
  void cancel(Transfer& transfer);
  void send_control(std::string message, Urgency urgency);
  // Ends all pending transfers, except the sends whose last frame has been taken.
  void lose(Loss why);

  bool has_output() const { return !priority_frames_.empty() || !sendable_.empty(); }
  bool control_sent() const { return unsent_in_order_ == 0 || loss; }
  // Returns the next frame, with at most `limit` bytes of a message. Call it only if has_output().
  Outgoing take(size_t limit);
  // Reports that a frame from take() has left the process.
  void sent(const Outgoing& outgoing);

  // A link may send a whole message past the queue if may_send_now(), and must then call count_sent().
  bool may_send_now(const SessionChannel& channel) const {
    return channel.sends.empty() && channel.sent_cost < channel.send_limit && unsent_in_order_ == 0;
  }
  void count_sent(SessionChannel& channel, size_t size) { channel.sent_cost += size + kMessageCost; }

  // Takes a frame that has arrived, and returns false if it is malformed. A data frame may be split into
  // several.
  bool deliver(Frame frame, const std::byte* payload, Lender* lender = nullptr);
  // Returns where the channel's next bytes belong, if a receive waits for them. Report them with placed().
  Bytes destination(uint64_t channel);
  // Does the same for up to `size` bytes of a scatter list, and returns how many of `parts` it has filled.
  size_t destinations(uint64_t channel, size_t size, std::span<Bytes> parts);
  void placed(Frame frame);
  // Does the same for bytes that arrive out of order, or returns null unless their place is contiguous. The
  // place stays valid until a receive is cancelled.
  std::byte* destination(uint64_t channel, uint32_t message, uint64_t offset, size_t size);

  std::vector<std::string> control_received;

 private:
  static constexpr size_t kMessageCost = 64;
  static size_t cost(FrameKind kind, size_t size) {
    return size + (kind == FrameKind::more ? 0 : kMessageCost);
  }

  SessionChannel* find(uint64_t id);
  void update_sendable(SessionChannel& channel);
  void consume(SessionChannel& channel, FrameKind kind, ConstBytes bytes);
  void account(SessionChannel& channel, FrameKind kind, size_t size);
  void end_receive(SessionChannel& channel, Transfer& transfer, Status status);
  void drain_backlog(SessionChannel& channel);
  void grant(SessionChannel& channel);

  const size_t window_;
  const bool loopback_;
  std::unordered_map<uint64_t, SessionChannel> channels_;
  RecentSet closed_;
  List<SessionChannel, SessionChannel> sendable_;
  std::deque<Outgoing> priority_frames_;
  size_t unsent_in_order_ = 0;  // control and abandon frames, which data must not overtake
};

}  // namespace shoal
