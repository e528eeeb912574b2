// NCCL's one-way connections, as channels of one spray or fabric link. NCCL's threads move the link while
// they call. A thread of our own does while they don't, since a peer may still be waiting for an ack.
#pragma once

#include <map>
#include <mutex>

#include "nccl/settings.h"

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
  std::deque<std::pair<std::shared_ptr<Peer>, uint64_t>> callers;  // with their channels
};

// Never destroyed, since its thread lasts as long as the process.
class Network {
 public:
  explicit Network(const Settings& settings);
  // For NCCL's log.
  const std::string& describe() const { return description_; }

  Listener* listen(Handle& handle);
  void close(Listener* listener);
  Comm* connect(const Handle& handle);
  // These give null if they must be called again.
  Comm* accept(Listener& listener);
  Request* post(Comm& comm, Bytes memory, bool sending);
  // Frees a request that has ended. Throws if it has failed.
  std::optional<size_t> test(Request& request);
  void close(Comm* comm);
  uint64_t bytes_sent();

 private:
  bool step();
  void wake();
  void run_in_background();

  std::mutex mutex_;
  std::unique_ptr<Link> link_;
  Address address_;
  std::string description_;
  std::map<uint64_t, Listener> listeners_;
  uint64_t calls_ = 0, bytes_sent_ = 0;
  bool is_asleep_ = false;
  Bell bell_;
};

}  // namespace shoal::nccl
