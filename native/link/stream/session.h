// Channels, matching and credits between two processes, over anything that carries frames in order.
// It does no I/O: it is handed the frames that came, and asked for the next to send.
//
// A channel's `cost` is the bytes sent on it so far, plus a fixed charge per message so that empty ones are
// bounded too. The receiver lets the cost run one `window` past the receives it has posted. What comes before
// its receive waits in the `backlog`.
#pragma once

#include <deque>
#include <unordered_map>

#include "base/recent_set.h"
#include "link/stream/frame.h"

namespace shoal {

struct Piece : Loan, Listed<Piece> {
  // Moves the bytes into memory of its own.
  void own();

  FrameKind kind = FrameKind::last;
  Buffer storage;
};

// The source of a frame's payload, if that can be kept where it is.
class Lender {
 public:
  virtual std::unique_ptr<Piece> lend() = 0;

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
  uint32_t sent_messages = 0, received_messages = 0;  // by frames that end one
  uint64_t sent_cost = 0;
  uint64_t send_limit;

  List<Transfer, Transfer> receives;
  List<Piece, Piece> backlog;  // owned
  uint64_t received_cost = 0;
  uint64_t posted_cost = 0;
  uint64_t granted;
  bool discarding = false;  // the rest of a message whose receive was cancelled
  bool half_closed = false;
};

class Session : public Peer {
 public:
  // In a `loopback` session, one object is both ends of a channel.
  Session(size_t window, bool loopback) : window_(window), loopback_(loopback) {}

  SessionChannel& open(uint64_t id);
  // Its transfers must have ended.
  void close(SessionChannel& channel);
  void send(SessionChannel& channel, Transfer& transfer);
  void receive(SessionChannel& channel, Transfer& transfer);
  void cancel(Transfer& transfer);
  void notify(std::string note, Urgency urgency);
  // Ends all pending transfers but the sends whose last frame was taken.
  void lose(Loss why);

  bool has_output() const { return !control_.empty() || !sendable_.empty(); }
  bool notes_sent() const { return unsent_in_order_ == 0 || loss; }
  // The next frame, with at most `most` bytes of message. Only if has_output().
  Outgoing take(size_t most);
  // The frame has left the process.
  void sent(const Outgoing& outgoing);

  // Whether a whole message may skip the queue now, and the bookkeeping once it has.
  bool may_send_now(const SessionChannel& channel) const {
    return channel.sends.empty() && channel.sent_cost < channel.send_limit && unsent_in_order_ == 0;
  }
  void count_sent(SessionChannel& channel, size_t size) { channel.sent_cost += size + kMessageCost; }

  // Takes a frame that came. A data frame may be cut into several. False if it is malformed.
  bool deliver(Frame frame, const std::byte* payload, Lender* lender = nullptr);
  // Where the channel's next bytes belong, if a receive waits for them; then report them with placed().
  Bytes destination(uint64_t channel);
  // The same over several of its parts, for at most `size` bytes. Gives how many of `parts` it has filled.
  size_t destinations(uint64_t channel, size_t size, std::span<Bytes> parts);
  void placed(Frame frame);
  // The same for bytes that are not next, if they lie in one piece; else null. It holds until a receive is
  // cancelled.
  std::byte* destination(uint64_t channel, uint32_t message, uint64_t offset, size_t size);

  std::vector<std::string> notes_received;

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
  std::deque<Outgoing> control_;
  size_t unsent_in_order_ = 0;  // notes and abandons, which data must not overtake
};

}  // namespace shoal
