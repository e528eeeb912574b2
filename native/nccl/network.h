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
  Comm* comm = nullptr;  // null while it is free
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
  Comm* connect(const Handle& handle);
  // accept() and post() return null if they must be called again.
  Comm* accept(Listener& listener);
  Request* post(Comm& comm, Bytes memory, bool sending);
  // If the request has ended, this frees it and returns its size. It throws if the request has failed.
  std::optional<size_t> test(Request& request);
  void close(Comm* comm);
  uint64_t bytes_sent() {
    return loop_.inspect([&] { return bytes_sent_; });
  }

 private:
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
  std::map<uint64_t, Listener> listeners_;
  uint64_t bytes_sent_ = 0;
  std::exception_ptr link_error_;
  ProgressLoop loop_;
};

}  // namespace shoal::nccl
