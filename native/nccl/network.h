// Implements NCCL's one-way connections as channels of one link. NCCL's threads poll the link during their
// calls. Between calls the progress loop's thread polls, since a peer may still wait for an acknowledgement.
#pragma once

#include <deque>
#include <map>

#include "nccl/settings.h"
#include "progress/loop.h"

namespace shoal::nccl {

struct Handle {
  Address address;
  uint64_t listener;
};

struct Comm;

struct Request : Transfer {
  // A link writes a message's bytes in any order. So if the GPU polls the buffer, the message is received as
  // a loan, and test() copies it.
  enum class Kind : uint8_t { send, receive, polled_receive };

  Comm* comm = nullptr;  // null while it is free
  std::byte* polled_buffer = nullptr;
};

struct Comm {
  std::shared_ptr<Peer> peer;
  Channel* channel;
  std::array<Request, 32> requests;
};

struct Listener {
  uint64_t id;
  std::deque<std::pair<std::shared_ptr<Peer>, uint64_t>> backlog;  // peers and channels to accept
};

// The Network is never destroyed, since its thread lasts as long as the process.
class Network final : private ProgressLoop::Owner {
 public:
  explicit Network(const Settings& settings);
  std::string describe() const { return link_->describe(); }

  Listener* listen(Handle& handle);
  void close(Listener* listener);
  // connect(), accept() and post() return null if they must be called again. connect() throws if the peer is
  // lost, refuses, or does not answer in time.
  Comm* connect(const Handle& handle);
  Comm* accept(Listener& listener);
  Request* post(Comm& comm, Bytes memory, Request::Kind kind);
  // If the request has ended, this frees it and returns its size. It throws if the request has failed.
  std::optional<size_t> test(Request& request);
  void close(Comm* comm);
  uint64_t bytes_sent() {
    return loop_.inspect([&] { return bytes_sent_; });
  }

 private:
  // The control messages that open a connection. The listening side answers without waiting for accept().
  struct ConnectMessage {
    enum Kind : uint64_t { request, accepted, refused } kind;
    uint64_t listener, channel;
  };
  // A connection for which connect() has not returned a comm yet.
  struct Attempt {
    std::shared_ptr<Peer> peer;
    uint64_t channel;
    Time deadline;
    std::optional<ConnectMessage::Kind> answer;
  };

  void send(Peer& peer, const ConnectMessage& message);
  void step();

  void on_event(Link&, Event& event) override;
  void on_link_error(Link&, const std::exception&) override { link_error_ = std::current_exception(); }
  // A call may have changed the link's timers, so a sleeping thread must set them again.
  bool before_unlock(ProgressLoop::State state) override { return state == ProgressLoop::State::asleep; }
  // The thread cannot report an error. It naps instead, and NCCL's next call meets the same error.
  bool should_nap(bool had_callers) override { return std::exchange(link_error_, nullptr) || had_callers; }
  Duration nap_length() override { return 2ms; }

  const std::unique_ptr<Link> link_;
  const Address address_;
  const Duration connect_timeout_;
  std::map<uint64_t, Listener> listeners_;
  std::map<uint64_t, Attempt> attempts_;  // by the id of the peer's listener
  uint64_t bytes_sent_ = 0;
  std::exception_ptr link_error_;
  ProgressLoop loop_;
};

}  // namespace shoal::nccl
