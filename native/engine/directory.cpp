#include "engine/directory.h"

#include "engine/wording.h"

namespace shoal {
namespace {

constexpr size_t kMaxEarlyNotes = 4096;

uint64_t key_of(uint64_t group, int rank) { return mix(group, rank); }
uint64_t key_of(const Group& group) { return key_of(group.roster().id(), group.roster().rank()); }

}  // namespace

void Directory::add(std::shared_ptr<Group> group) {
  groups_[key_of(*group)] = group;
  std::deque<Early> waiting = std::exchange(early_, {});
  for (Early& early : waiting) deliver(*early.link, early.event);
  for (Early& early : waiting) {
    if (early.event.peer->loss) group->on_lost(*early.event.peer);
  }
}

void Directory::close(Group& group) {
  // An error in one group is often why a process leaves the others, whose members deserve the true cause.
  for (const auto& [key, other] : groups_) {
    if (first_error_.empty() && other->failure()) first_error_ = other->failure()->what();
  }
  group.close(first_error_);
  group.unlist();
  closed_.add(key_of(group));
  groups_.erase(key_of(group));
  if (groups_.empty()) first_error_.clear();
}

void Directory::close_all() {
  while (!groups_.empty()) close(*std::shared_ptr(groups_.begin()->second));
}

void Directory::fail_all(const Error& error) {
  for (const auto& [key, group] : groups_) group->fail(error);
}

void Directory::deliver(Link& link, Event& event) {
  if (event.kind == Event::Kind::lost) {
    for (const auto& [key, group] : groups_) group->on_lost(*event.peer);
    return;
  }
  NoteHeader header;
  if (event.note.size() < sizeof header) return;
  std::memcpy(&header, event.note.data(), sizeof header);
  const uint64_t key = key_of(header.group, header.to);
  if (const auto found = groups_.find(key); found != groups_.end()) {
    found->second->on_note(header, std::string_view(event.note).substr(sizeof header), event.peer);
  } else if (!closed_.contains(key)) {
    if (early_.size() == kMaxEarlyNotes) early_.pop_front();
    early_.push_back({&link, event});
  } else if (header.kind == NoteKind::hello) {
    const NoteHeader left{NoteKind::left, 0, UINT64_MAX, UINT64_MAX, 0, header.group, header.to, header.from};
    link.notify(*event.peer, encode(left, wording::reason_for_leaving(first_error_)), Urgency::wake);
  }
}

}  // namespace shoal
