#include "p2p/peer_state.h"

namespace shoal::p2p {

void PeerState::on_control(std::string_view message) {
  try {
    const auto header = take<Header>(message);
    if (header.kind <= Kind::release) return server.on_control(header, message);
    if (header.kind <= Kind::recall) return client.on_control(header, message);
    if (header.kind == Kind::bye) {
      is_closing_ |= !is_needed();
      return connection.send(make_message({is_closing_ ? Kind::go : Kind::stay}));
    }
    if (header.kind == Kind::stay) return void(is_closing_ = false);
  } catch (const Error&) {
    is_closing_ = false;
  }
  connection.link.remove_peer(*connection.peer);
}

void PeerState::on_lost() {
  is_lost_ = true;
  server.on_lost();
}

bool PeerState::advance() {
  // The peer is lost, but its last messages have not been handled yet.
  if (connection.peer->loss && !is_lost_) return true;
  const bool moved = server.advance() | client.advance(is_closing_);
  if (!remote_ || !remote_->is_removed || !client.is_idle() || is_closing_) return moved;
  remote_.reset();
  is_closing_ = true;
  connection.send(make_message({Kind::bye}));
  return true;
}

}  // namespace shoal::p2p
