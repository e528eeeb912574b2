#include "nccl/network.h"

#include <poll.h>

#include "base/thread.h"
#include "link/fabric/fabric_link.h"

namespace shoal::nccl {
namespace {

constexpr int kNapMilliseconds = 2;

// The note that opens a connection.
struct Call {
  uint64_t listener, channel;
};

}  // namespace

Network::Network(const Settings& settings) {
  const SprayOptions& options = settings.options;
  if (settings.uses_fabric) {
    auto fabric = std::make_unique<FabricLink>();
    address_ = fabric->listen({options.ips[0]}, options.first_port, options.last_port);
    description_ = "libfabric's " + fabric->describe();
    link_ = std::move(fabric);
  } else {
    auto spray = std::make_unique<SprayLink>();
    address_ = spray->listen(options);
    description_ = "spraying UDP on " + settings.names;
    link_ = std::move(spray);
  }
  start_thread("shoal-nccl", [this] { run_in_background(); }).detach();
}

Listener* Network::listen(Handle& handle) {
  std::lock_guard lock(mutex_);
  handle = {address_, random_secret()[0]};
  return &(listeners_[handle.listener] = {handle.listener});
}

void Network::close(Listener* listener) {
  std::lock_guard lock(mutex_);
  listeners_.erase(uint64_t(listener->id));
}

Comm* Network::connect(const Handle& handle) {
  std::lock_guard lock(mutex_);
  const Call call{handle.listener, random_secret()[0]};
  const std::shared_ptr<Peer> peer = link_->add_peer(handle.address);
  link_->notify(*peer, std::string(reinterpret_cast<const char*>(&call), sizeof call), Urgency::wake);
  wake();
  return new Comm{peer, &link_->open(*peer, call.channel)};
}

Comm* Network::accept(Listener& listener) {
  std::lock_guard lock(mutex_);
  wake();
  if (listener.callers.empty()) return nullptr;
  const auto [peer, channel] = listener.callers.front();
  listener.callers.pop_front();
  return new Comm{peer, &link_->open(*peer, channel)};
}

Request* Network::post(Comm& comm, Bytes memory, bool sending) {
  std::lock_guard lock(mutex_);
  const auto request = std::ranges::find(comm.requests, nullptr, &Request::comm);
  if (request == comm.requests.end()) return nullptr;
  request->comm = &comm;
  request->use(memory);
  sending ? link_->send(*comm.channel, *request) : link_->receive(*comm.channel, *request);
  wake();
  return request;
}

std::optional<size_t> Network::test(Request& request) {
  std::lock_guard lock(mutex_);
  if (request.status == Status::pending) wake();
  if (request.status == Status::pending) return {};
  const Comm& comm = *std::exchange(request.comm, nullptr);
  if (request.status == Status::truncated) {
    throw Error(Fault::usage, "a message of " + std::to_string(request.size) +
                                  " bytes came for a receive of " + std::to_string(request.capacity));
  }
  if (request.status != Status::done) {
    const std::optional<Loss>& loss = comm.peer->loss;
    throw Error(Fault::peer, !loss          ? "the sender closed the connection"
                             : loss->exited ? "the peer has exited"
                                            : "the peer is lost: " + loss->detail);
  }
  bytes_sent_ += request.sending ? request.size : 0;
  return request.size;
}

void Network::close(Comm* comm) {
  std::lock_guard lock(mutex_);
  for (Request& request : comm->requests) link_->cancel(request);
  link_->close(*comm->channel);
  delete comm;
  wake();
}

uint64_t Network::bytes_sent() {
  std::lock_guard lock(mutex_);
  return bytes_sent_;
}

bool Network::step() {
  std::vector<Event> events;
  const bool moved = link_->poll(events);
  for (const Event& event : events) {
    Call call;
    if (event.note.size() != sizeof call) continue;
    std::memcpy(&call, event.note.data(), sizeof call);
    const auto listener = listeners_.find(call.listener);
    if (listener != listeners_.end()) listener->second.callers.emplace_back(event.peer, call.channel);
  }
  return link_->flush() || moved;
}

// Moves the link, and gets the thread to set its timers anew.
void Network::wake() {
  ++calls_;
  step();
  if (std::exchange(is_asleep_, false)) bell_.ring();
}

void Network::run_in_background() {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0;; lock.lock()) {
    // While NCCL keeps calling, every packet would wake this thread for nothing.
    bool naps = std::exchange(seen, calls_) != calls_;
    try {
      is_asleep_ = !naps && !step() && link_->prepare_sleep(true);
    } catch (const std::exception&) {
      naps = true;  // NCCL's next call meets the same trouble, and can report it.
    }
    pollfd descriptors[] = {{bell_.number(), POLLIN}, {link_->descriptor(), POLLIN}};
    const int milliseconds = naps ? kNapMilliseconds : is_asleep_ ? -1 : 0;
    link_->end_sleep();
    lock.unlock();
    poll(descriptors, naps ? 1 : 2, milliseconds);
    if (descriptors[0].revents) bell_.clear();
  }
}

}  // namespace shoal::nccl
