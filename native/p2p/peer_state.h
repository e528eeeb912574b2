// A worker's state for its connection with a worker of another agent. Each side may be the other's client.
#pragma once

#include "p2p/client.h"
#include "p2p/server.h"

namespace shoal::p2p {

class PeerState {
 public:
  PeerState(WorkerState& worker, Link& link, std::shared_ptr<Peer> peer)
      : connection{link, std::move(peer)}, client(worker, connection), server(worker, connection) {}

  void use_for(const std::shared_ptr<Remote>& remote) { remote_ = remote; }
  void on_control(std::string_view message);
  bool advance();
  // Work that was queued after both sides agreed to close the connection needs a new one.
  bool was_closed_by_agreement() const { return is_closing_ && is_lost_; }

  // Called when the peer is lost, after all its messages have been handled.
  void on_lost();
  bool has_ended() const { return is_lost_ && client.is_idle() && server.is_idle(); }
  Time deadline() const { return is_closing_ || is_lost_ ? Time::max() : client.deadline(); }

  const Connection connection;
  Client client;
  Server server;

 private:
  bool is_needed() const { return remote_ || !client.is_idle(); }

  std::shared_ptr<Remote> remote_;  // null unless this agent has added the peer
  bool is_closing_ = false, is_lost_ = false;
};

}  // namespace shoal::p2p
