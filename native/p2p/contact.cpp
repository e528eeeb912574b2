#include "p2p/contact.h"

namespace shoal::p2p {

void Contact::on_note(std::string_view note) {
  try {
    const auto header = take<Header>(note);
    if (header.kind <= Kind::release) return server.on_note(header, note);
    if (header.kind <= Kind::recall) return client.on_note(header, note);
    if (header.kind == Kind::bye) {
      is_leaving_ |= !is_needed();
      return line.send(Line::begin({is_leaving_ ? Kind::go : Kind::stay}));
    }
    if (header.kind == Kind::stay) return void(is_leaving_ = false);
  } catch (const Error&) {
    is_leaving_ = false;
  }
  line.link.remove_peer(*line.peer);
}

void Contact::on_lost() {
  is_lost_ = true;
  server.on_lost();
}

bool Contact::advance() {
  // Its last notes are still to come.
  if (line.peer->loss && !is_lost_) return true;
  const bool moved = server.advance() | client.advance(is_leaving_);
  if (!user_ || !user_->is_removed || !client.is_idle() || is_leaving_) return moved;
  user_.reset();
  is_leaving_ = true;
  line.send(Line::begin({Kind::bye}));
  return true;
}

}  // namespace shoal::p2p
