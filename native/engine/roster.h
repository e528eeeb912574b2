#pragma once

#include <array>
#include <set>

#include "collectives/context.h"
#include "engine/notes.h"

namespace shoal {

struct Member {
  Link* link;
  Address address;
  int host;           // equal for members that share one
  int number;         // its rank in the whole job, which is what messages show
  std::string where;  // "node07, pid 4121"
};

enum ChannelKind { kCheckChannel, kDataChannel, kSendRecvChannel, kChannelKinds };

std::string encode(const NoteHeader& header, std::string_view body = {});

// A group's members, and the connections to those it has had to do with: its `contacts`.
class Roster final : public Router {
 public:
  Roster(uint64_t id, std::string name, int rank, std::vector<Member> members);

  uint64_t id() const { return id_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  const Member& member(int rank) const { return members_[rank]; }
  const std::vector<int>& contacts() const { return contact_ranks_; }

  Route route(int rank, int channel_kind) override {
    if (!contacts_[rank]) connect(rank);
    return contacts_[rank]->routes[channel_kind];
  }
  // Makes `rank` a contact, and tells it so.
  void connect(int rank);
  // `rank` has reached this one, as `peer`.
  void meet(int rank, std::shared_ptr<Peer> peer);
  const Peer* peer(int rank) const { return contacts_[rank] ? contacts_[rank]->peer.get() : nullptr; }
  void notify(int rank, NoteHeader header, std::string_view body = {});
  void notify_contacts(const NoteHeader& header, std::string_view body);
  bool notes_sent(int rank) const { return members_[rank].link->notes_sent(*peer(rank)); }
  void disconnect();

  // For messages: "rank 3", "rank 3 (node07, pid 4121)", "ranks 0-6, 9" and " on group "dp"".
  std::string name(int rank) const { return "rank " + std::to_string(members_[rank].number); }
  std::string full_name(int rank) const { return name(rank) + " (" + members_[rank].where + ")"; }
  std::string names(const std::set<int>& ranks) const;
  std::string on_group() const { return " on group \"" + name_ + "\""; }

 private:
  struct Contact {
    std::shared_ptr<Peer> peer;
    std::array<Route, kChannelKinds> routes;
  };

  const uint64_t id_;
  const std::string name_;
  const int rank_;
  const std::vector<Member> members_;
  std::vector<std::unique_ptr<Contact>> contacts_;
  std::vector<int> contact_ranks_;
};

}  // namespace shoal
