#include "nccl/network.h"

#include <cstring>

#include "base/error.h"

namespace shoal::nccl {
namespace {

// The control message that opens a connection.
struct ConnectMessage {
  uint64_t listener, channel;
};

}  // namespace

Network::Network(const Settings& settings)
    : link_(settings.link->create()),
      address_(link_->listen(settings.options)),
      loop_(*this, {link_.get()}, {.thread_name = "shoal-nccl", .owner_name = "NCCL plugin"}) {}

Listener* Network::listen(Handle& handle) {
  handle = {address_, random_secret()[0]};
  return loop_.inspect([&] { return &(listeners_[handle.listener] = {handle.listener}); });
}

void Network::close(Listener* listener) {
  loop_.inspect([&] { listeners_.erase(uint64_t(listener->id)); });
}

Comm* Network::connect(const Handle& handle) {
  ProgressLoop::Lock lock(loop_);
  const ConnectMessage message{handle.listener, random_secret()[0]};
  const std::shared_ptr<Peer> peer = link_->add_peer(handle.address);
  link_->send_control(*peer, std::string(as_chars(bytes_of(message))), Urgency::wake);
  step();
  return new Comm{peer, &link_->open(*peer, message.channel)};
}

Comm* Network::accept(Listener& listener) {
  ProgressLoop::Lock lock(loop_);
  step();
  if (listener.backlog.empty()) return nullptr;
  const auto [peer, channel] = listener.backlog.front();
  listener.backlog.pop_front();
  return new Comm{peer, &link_->open(*peer, channel)};
}

Request* Network::post(Comm& comm, Bytes memory, bool sending) {
  ProgressLoop::Lock lock(loop_);
  const auto request = std::ranges::find(comm.requests, nullptr, &Request::comm);
  if (request == comm.requests.end()) return nullptr;
  request->comm = &comm;
  request->use(memory);
  sending ? link_->send(*comm.channel, *request) : link_->receive(*comm.channel, *request);
  step();
  return request;
}

std::optional<size_t> Network::test(Request& request) {
  ProgressLoop::Lock lock(loop_);
  if (request.status == Status::pending) step();
  if (request.status == Status::pending) return {};
  const Comm& comm = *std::exchange(request.comm, nullptr);
  if (request.status == Status::truncated) {
    throw Error(Fault::usage, "a message of ", request.size, " bytes came for a receive of ",
                request.capacity);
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
  ProgressLoop::Lock lock(loop_);
  for (Request& request : comm->requests) link_->cancel(request);
  link_->close(*comm->channel);
  delete comm;
  step();
}

// Runs one round on NCCL's thread, and throws if the link fails in it.
void Network::step() {
  link_error_ = nullptr;
  loop_.step();
  if (link_error_) std::rethrow_exception(link_error_);
}

void Network::on_event(Link&, Event& event) {
  ConnectMessage message;
  if (event.message.size() != sizeof message) return;
  std::memcpy(&message, event.message.data(), sizeof message);
  const auto listener = listeners_.find(message.listener);
  if (listener != listeners_.end()) listener->second.backlog.emplace_back(event.peer, message.channel);
}

}  // namespace shoal::nccl
