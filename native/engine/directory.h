#pragma once

#include "base/recent_set.h"
#include "engine/group.h"

namespace shoal {

// A process's groups, and the way of a link's events to them.
class Directory {
 public:
  void add(std::shared_ptr<Group> group);
  void close(Group& group);
  void close_all();
  void fail_all(const Error& error);
  void deliver(Link& link, Event& event);

  // The groups with something pending.
  List<Group, Group> active;

 private:
  struct Early {
    Link* link;
    Event event;
  };

  std::unordered_map<uint64_t, std::shared_ptr<Group>> groups_;
  RecentSet closed_;
  std::deque<Early> early_;  // for groups that other ranks have made before this one
  std::string first_error_;
};

}  // namespace shoal
