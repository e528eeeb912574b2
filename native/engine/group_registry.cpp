#include "engine/group_registry.h"

#include "engine/error_text.h"

namespace shoal {
namespace {

constexpr size_t kMaxEarlyMessages = 4096;

uint64_t key_of(uint64_t group, int rank) { return mix(group, rank); }
uint64_t key_of(const Group& group) { return key_of(group.members().id(), group.members().rank()); }

}  // namespace

void GroupRegistry::add(std::shared_ptr<Group> group) {
  groups_[key_of(*group)] = group;
  std::deque<Early> waiting = std::exchange(early_, {});
  for (Early& early : waiting) deliver(*early.link, early.event);
  for (Early& early : waiting) {
    if (early.event.peer->loss) group->on_lost(*early.event.peer);
  }
}

void GroupRegistry::close(Group& group) {
  // A process often leaves all its groups because one has failed, so every group is told that error.
  for (const auto& [key, other] : groups_) {
    if (first_error_.empty() && other->failure()) first_error_ = other->failure()->what();
  }
  group.close(first_error_);
  group.unlist();
  closed_.add(key_of(group));
  groups_.erase(key_of(group));
  if (groups_.empty()) first_error_.clear();
}

void GroupRegistry::close_all() {
  while (!groups_.empty()) close(*std::shared_ptr(groups_.begin()->second));
}

void GroupRegistry::fail_all(const Error& error) {
  for (const auto& [key, group] : groups_) group->fail(error);
}

void GroupRegistry::deliver(Link& link, Event& event) {
  if (event.kind == Event::Kind::lost) {
    for (const auto& [key, group] : groups_) group->on_lost(*event.peer);
    return;
  }
  ControlHeader header;
  if (event.message.size() < sizeof header) return;
  std::memcpy(&header, event.message.data(), sizeof header);
  const uint64_t key = key_of(header.group, header.to);
  if (const auto found = groups_.find(key); found != groups_.end()) {
    found->second->on_control(header, std::string_view(event.message).substr(sizeof header), event.peer);
  } else if (!closed_.contains(key)) {
    if (early_.size() == kMaxEarlyMessages) early_.pop_front();
    early_.push_back({&link, event});
  } else if (header.kind == ControlKind::hello) {
    // This rank has closed the group, and no longer knows its counts, so the reply gives the largest values.
    const ControlHeader left{.kind = ControlKind::left,
                             .number = UINT64_MAX,
                             .size = UINT64_MAX,
                             .group = header.group,
                             .from = header.to,
                             .to = header.from};
    link.send_control(*event.peer, encode(left, error_text::reason_for_leaving(first_error_)), Urgency::wake);
  }
}

}  // namespace shoal
