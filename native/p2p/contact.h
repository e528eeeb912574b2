// A lane's connection with one of another agent's, on which each may be the other's client.
#pragma once

#include "p2p/client.h"
#include "p2p/server.h"

namespace shoal::p2p {

class Contact {
 public:
  Contact(Desk& desk, Link& link, std::shared_ptr<Peer> peer)
      : line{link, std::move(peer)}, client(desk, line), server(desk, line) {}

  void use_for(const std::shared_ptr<Remote>& remote) { user_ = remote; }
  void on_note(std::string_view note);
  bool advance();
  // Whether both sides have agreed to end the connection. Work that came since then needs a new one.
  bool has_parted() const { return is_leaving_ && is_lost_; }

  // All that it sent has been handled.
  void on_lost();
  bool has_ended() const { return is_lost_ && client.is_idle() && server.is_idle(); }
  Time deadline() const { return is_leaving_ || is_lost_ ? Time::max() : client.deadline(); }

  const Line line;
  Client client;
  Server server;

 private:
  bool is_needed() const { return user_ || !client.is_idle(); }

  std::shared_ptr<Remote> user_;
  bool is_leaving_ = false, is_lost_ = false;
};

}  // namespace shoal::p2p
