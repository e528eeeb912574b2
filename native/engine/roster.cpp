#include "engine/roster.h"

namespace shoal {

std::string encode(const NoteHeader& header, std::string_view body) {
  body = body.substr(0, Link::kLargestNote - sizeof header);
  std::string note;
  note.reserve(sizeof header + body.size());
  return std::move(note.append(reinterpret_cast<const char*>(&header), sizeof header).append(body));
}

Roster::Roster(uint64_t id, std::string name, int rank, std::vector<Member> members)
    : id_(id),
      name_(std::move(name)),
      rank_(rank),
      members_(std::move(members)),
      contacts_(members_.size()) {}

void Roster::connect(int rank) {
  if (contacts_[rank]) return;
  meet(rank, members_[rank].link->add_peer(members_[rank].address));
  notify(rank, {.kind = NoteKind::hello});
}

void Roster::meet(int rank, std::shared_ptr<Peer> peer) {
  if (contacts_[rank]) return;
  auto contact = std::make_unique<Contact>(std::move(peer));
  Link* link = members_[rank].link;
  // Named by both ranks, since one process may hold several ranks of a group.
  auto open = [&](int channel_kind, int from, int to) {
    return &link->open(*contact->peer, mix(mix(mix(id_, channel_kind), from), to));
  };
  for (int channel_kind = 0; channel_kind < kChannelKinds; ++channel_kind) {
    contact->routes[channel_kind] = {link, open(channel_kind, rank_, rank), open(channel_kind, rank, rank_)};
  }
  contacts_[rank] = std::move(contact);
  contact_ranks_.push_back(rank);
}

void Roster::notify(int rank, NoteHeader header, std::string_view body) {
  connect(rank);
  header.group = id_;
  header.from = rank_;
  header.to = rank;
  const bool expected = header.kind == NoteKind::offer || header.kind == NoteKind::accept;
  members_[rank].link->notify(*contacts_[rank]->peer, encode(header, body),
                              expected ? Urgency::when_expected : Urgency::wake);
}

void Roster::notify_contacts(const NoteHeader& header, std::string_view body) {
  for (int rank : contact_ranks_) {
    if (rank != rank_) notify(rank, header, body);
  }
}

void Roster::disconnect() {
  for (int rank : contact_ranks_) {
    for (const Route& route : contacts_[rank]->routes) {
      route.link->close(*route.out);
      route.link->close(*route.in);
    }
    contacts_[rank].reset();
  }
  contact_ranks_.clear();
}

std::string Roster::names(const std::set<int>& ranks) const {
  if (ranks.size() == 1) return full_name(*ranks.begin());
  std::set<int> numbers;
  for (int rank : ranks) numbers.insert(members_[rank].number);
  std::string text;
  for (int number : numbers) {
    const bool follows = numbers.contains(number - 1);
    if (follows && numbers.contains(number + 1)) continue;
    const bool ends_run = follows && numbers.contains(number - 2);
    text += (text.empty() ? "ranks " : ends_run ? "-" : ", ") + std::to_string(number);
  }
  return text;
}

}  // namespace shoal
