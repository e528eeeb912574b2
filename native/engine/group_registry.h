// Holds a process's groups, and routes the links' events to them.
#pragma once

#include "base/recent_set.h"
#include "engine/group.h"

namespace shoal {

class GroupRegistry {
 public:
  void add(std::shared_ptr<Group> group);
  void close(Group& group);
  void close_all();
  void fail_all(const Error& error);
  void deliver(Link& link, Event& event);

  // The groups with something pending.
  List<Group> active;

 private:
  struct Early {
    Link* link;
    Event event;
  };

  std::unordered_map<uint64_t, std::shared_ptr<Group>> groups_;
  RecentSet closed_;
  std::deque<Early> early_;  // messages for groups that this process has not created yet
  std::string first_error_;
};

}  // namespace shoal
