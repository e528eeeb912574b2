#include "engine/mailbox.h"

namespace shoal {
namespace {

constexpr size_t kLongestInOffer = 16 * KiB;
constexpr size_t kMaxRidingPerPeer = 1 * MiB;

std::string amount(size_t size, Dtype dtype) {
  return std::to_string(size / info(dtype).size) + " x " + info(dtype).name;
}

}  // namespace

void Mailbox::post(std::shared_ptr<Mail> mail) {
  const Bytes buffer = mail->buffer;
  if (mail->sending) {
    const NoteHeader offer{NoteKind::offer, static_cast<int32_t>(mail->dtype), mail->ticket = next_ticket_++,
                           buffer.size(), mail->tag};
    size_t& unmatched = tallies_[mail->rank].riding;
    mail->rides_in_offer = buffer.size() <= std::min(kLongestInOffer, kMaxRidingPerPeer - unmatched);
    const size_t riding = mail->rides_in_offer ? buffer.size() : 0;
    unmatched += riding;
    roster_.notify(mail->rank, offer, {reinterpret_cast<const char*>(buffer.data()), riding});
    return check_reachable(offered_[offer.number] = std::move(mail));
  }
  for (auto [entry, end] = offers_.equal_range(mail->tag); entry != end; ++entry) {
    if (mail->rank != kAnySource && mail->rank != entry->second.header.from) continue;
    const Offer offer = std::move(entry->second);
    offers_.erase(entry);
    return match(std::move(mail), offer.header, offer.data);
  }
  check_reachable(receives_.emplace(mail->tag, mail)->second);
}

// Connects to a rank that could end the wait, so that its exit is noticed. For any source, one is enough.
void Mailbox::check_reachable(const std::shared_ptr<Mail>& mail) {
  const bool any = mail->rank == kAnySource;
  if (any && roster_.size() == 1) return;
  for (int distance = 1; distance < (any ? roster_.size() : 2); ++distance) {
    const int rank = any ? (roster_.rank() + distance) % roster_.size() : mail->rank;
    roster_.connect(rank);
    if (!gone_.contains(rank)) return;
  }
  troubles.push_back({mail, {}});
}

void Mailbox::on_offer(const NoteHeader& header, std::string_view data) {
  if (static_cast<size_t>(header.detail) >= std::size(kDtypes)) return;
  for (auto [entry, end] = receives_.equal_range(header.tag); entry != end; ++entry) {
    if (entry->second->rank != kAnySource && entry->second->rank != header.from) continue;
    std::shared_ptr<Mail> receive = std::move(entry->second);
    receives_.erase(entry);
    return match(std::move(receive), header, data);
  }
  offers_.emplace(header.tag, Offer{header, std::string(data)});
}

void Mailbox::match(std::shared_ptr<Mail> receive, const NoteHeader& offer, std::string_view data) {
  Mail& mail = *under_way_.emplace_back(receive);
  mail.rank = mail.source = offer.from;
  const auto dtype = static_cast<Dtype>(offer.detail);
  const bool as_bytes = dtype == Dtype::uint8 || mail.dtype == Dtype::uint8;
  if (offer.size > mail.buffer.size() || (dtype != mail.dtype && !as_bytes)) {
    mail.message.status = Status::cancelled;
    troubles.push_back({receive, roster_.full_name(offer.from) + " sends " + amount(offer.size, dtype) +
                                     ", but " + roster_.full_name(roster_.rank()) + " receives " +
                                     amount(mail.buffer.size(), mail.dtype)});
    return;
  }
  if (data.size() == offer.size) {
    std::ranges::copy(std::as_bytes(std::span(data)), mail.buffer.data());
  } else {
    const Route route = roster_.route(offer.from, kSendRecvChannel);
    mail.position = ++tallies_[offer.from].accepted;
    mail.message.link = route.link;
    mail.message.use(mail.buffer.first(offer.size));
    route.link->receive(*route.in, mail.message);
  }
  roster_.notify(offer.from, {.kind = NoteKind::accept, .number = offer.number});
}

void Mailbox::on_accept(const NoteHeader& header) {
  auto entry = offered_.extract(header.number);
  if (!entry) return;
  Mail& mail = *entry.mapped();
  bytes_sent += mail.buffer.size();
  if (mail.rides_in_offer) {
    tallies_[mail.rank].riding -= mail.buffer.size();
    return ledger_.finish(mail);
  }
  const Route route = roster_.route(mail.rank, kSendRecvChannel);
  ++tallies_[mail.rank].sent;
  mail.message.link = route.link;
  mail.message.use(mail.buffer);
  route.link->send(*route.out, mail.message);
  under_way_.push_back(std::move(entry.mapped()));
}

void Mailbox::on_gone(int rank, uint64_t delivered) {
  gone_.insert(rank);
  std::erase_if(offers_, [&](const auto& entry) {
    return entry.second.header.from == rank && entry.second.data.size() != entry.second.header.size;
  });
  for (const auto& [ticket, mail] : offered_) check_reachable(mail);
  for (const auto& [tag, mail] : receives_) check_reachable(mail);
  for (const auto& mail : under_way_) {
    if (mail->rank == rank && mail->position > delivered) troubles.push_back({mail, {}});
  }
}

bool Mailbox::advance() {
  return std::erase_if(under_way_, [&](const std::shared_ptr<Mail>& mail) {
    if (mail->message.status == Status::peer_lost) troubles.push_back({mail, {}});
    // A receive is not done before its acceptance has left, since the process may exit right after.
    if (!mail->message.ok() || !(mail->sending || roster_.notes_sent(mail->rank))) return false;
    ledger_.finish(*mail);
    return true;
  });
}

std::vector<std::shared_ptr<Mail>> Mailbox::pending() const {
  std::vector<std::shared_ptr<Mail>> all(under_way_.begin(), under_way_.end());
  for (const auto& [ticket, mail] : offered_) all.push_back(mail);
  for (const auto& [tag, mail] : receives_) all.push_back(mail);
  return all;
}

uint64_t Mailbox::progress(const Mail& mail) const {
  if (mail.message.status != Status::pending) return 0;
  uint64_t moved = 0;
  for (const auto& other : under_way_) {
    if (other->rank == mail.rank && other->sending == mail.sending) moved = mix(moved, other->message.size);
  }
  return moved;
}

bool Mailbox::fail_unmatched(Mail& mail, const Error& error) {
  auto is_it = [&](const auto& entry) { return entry.second.get() == &mail; };
  if (mail.sending ? !offered_.erase(mail.ticket) : !std::erase_if(receives_, is_it)) return false;
  ledger_.finish(mail, error);
  return true;
}

void Mailbox::fail_all(const Error& error) {
  for (const auto& mail : under_way_) {
    if (mail->message.status == Status::pending) mail->message.link->cancel(mail->message);
    ledger_.finish(*mail, mail->message.ok() ? std::nullopt : std::optional(error));
  }
  under_way_.clear();
  for (const auto& mail : pending()) ledger_.finish(*mail, error);
  offered_.clear();
  receives_.clear();
  offers_.clear();
  troubles.clear();
}

}  // namespace shoal
