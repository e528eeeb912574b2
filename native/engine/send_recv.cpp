#include "engine/send_recv.h"

namespace shoal {
namespace {

constexpr size_t kMaxEagerSize = 16 * KiB;
constexpr size_t kMaxEagerBytesPerPeer = 1 * MiB;

std::string amount(size_t size, Dtype dtype) {
  return std::to_string(size / info(dtype).size) + " x " + info(dtype).name;
}

}  // namespace

void SendRecvMatcher::post(std::shared_ptr<SendRecv> op) {
  const Bytes buffer = op->buffer;
  if (op->sending) {
    const ControlHeader offer{ControlKind::offer, static_cast<int32_t>(op->dtype),
                              op->send_id = next_send_id_++, buffer.size(), op->tag};
    size_t& unmatched = counters_[op->rank].eager_bytes;
    op->is_eager = buffer.size() <= std::min(kMaxEagerSize, kMaxEagerBytesPerPeer - unmatched);
    const size_t eager_bytes = op->is_eager ? buffer.size() : 0;
    unmatched += eager_bytes;
    members_.send_control(op->rank, offer, as_chars(buffer.first(eager_bytes)));
    return check_reachable(sends_[offer.number] = std::move(op));
  }
  for (auto [entry, end] = offers_.equal_range(op->tag); entry != end; ++entry) {
    if (op->rank != kAnySource && op->rank != entry->second.header.from) continue;
    const Offer offer = std::move(entry->second);
    offers_.erase(entry);
    return match(std::move(op), offer.header, offer.data);
  }
  check_reachable(receives_.emplace(op->tag, op)->second);
}

// Connects to a rank that could match `op`, so that its exit is noticed. If none is left, `op` gets an error.
void SendRecvMatcher::check_reachable(const std::shared_ptr<SendRecv>& op) {
  const bool any = op->rank == kAnySource;
  if (any && members_.size() == 1) return;
  for (int distance = 1; distance < (any ? members_.size() : 2); ++distance) {
    const int rank = any ? (members_.rank() + distance) % members_.size() : op->rank;
    members_.connect(rank);
    if (!gone_.contains(rank)) return;
  }
  errors.push_back({op});
}

void SendRecvMatcher::on_offer(const ControlHeader& header, std::string_view data) {
  if (static_cast<size_t>(header.detail) >= std::size(kDtypes)) return;
  for (auto [entry, end] = receives_.equal_range(header.tag); entry != end; ++entry) {
    if (entry->second->rank != kAnySource && entry->second->rank != header.from) continue;
    std::shared_ptr<SendRecv> receive = std::move(entry->second);
    receives_.erase(entry);
    return match(std::move(receive), header, data);
  }
  offers_.emplace(header.tag, Offer{header, std::string(data)});
}

void SendRecvMatcher::match(std::shared_ptr<SendRecv> receive, const ControlHeader& offer,
                            std::string_view data) {
  SendRecv& op = *in_flight_.emplace_back(receive);
  op.rank = op.source = offer.from;
  const auto dtype = static_cast<Dtype>(offer.detail);
  const bool as_bytes = dtype == Dtype::uint8 || op.dtype == Dtype::uint8;
  if (offer.size > op.buffer.size() || (dtype != op.dtype && !as_bytes)) {
    op.message.status = Status::cancelled;
    errors.push_back({receive, members_.full_name(offer.from) + " sends " + amount(offer.size, dtype) +
                                   ", but " + members_.full_name(members_.rank()) + " receives " +
                                   amount(op.buffer.size(), op.dtype)});
    return;
  }
  if (data.size() == offer.size) {
    std::ranges::copy(std::as_bytes(std::span(data)), op.buffer.data());
  } else {
    const Route route = members_.route(offer.from, kSendRecvChannel);
    op.position = ++counters_[offer.from].accepted;
    op.message.link = route.link;
    op.message.use(op.buffer.first(offer.size));
    route.link->receive(*route.in, op.message);
  }
  members_.send_control(offer.from, {.kind = ControlKind::accept, .number = offer.number});
}

void SendRecvMatcher::on_accept(const ControlHeader& header) {
  auto entry = sends_.extract(header.number);
  if (!entry) return;
  SendRecv& op = *entry.mapped();
  bytes_sent += op.buffer.size();
  if (op.is_eager) {
    counters_[op.rank].eager_bytes -= op.buffer.size();
    return tracker_.finish(op);
  }
  const Route route = members_.route(op.rank, kSendRecvChannel);
  ++counters_[op.rank].sent;
  op.message.link = route.link;
  op.message.use(op.buffer);
  route.link->send(*route.out, op.message);
  in_flight_.push_back(std::move(entry.mapped()));
}

void SendRecvMatcher::on_gone(int rank, uint64_t delivered) {
  gone_.insert(rank);
  std::erase_if(offers_, [&](const auto& entry) {
    return entry.second.header.from == rank && entry.second.data.size() != entry.second.header.size;
  });
  for (const auto& [send_id, op] : sends_) check_reachable(op);
  for (const auto& [tag, op] : receives_) check_reachable(op);
  for (const auto& op : in_flight_) {
    if (op->rank == rank && op->position > delivered) errors.push_back({op});
  }
}

bool SendRecvMatcher::advance() {
  return std::erase_if(in_flight_, [&](const std::shared_ptr<SendRecv>& op) {
    if (op->message.status == Status::peer_lost) errors.push_back({op});
    // A receive is not done before its acceptance has left, since the process may exit right after.
    if (!op->message.ok() || !(op->sending || members_.control_sent(op->rank))) return false;
    tracker_.finish(*op);
    return true;
  });
}

std::vector<std::shared_ptr<SendRecv>> SendRecvMatcher::pending() const {
  std::vector<std::shared_ptr<SendRecv>> all(in_flight_.begin(), in_flight_.end());
  for (const auto& [send_id, op] : sends_) all.push_back(op);
  for (const auto& [tag, op] : receives_) all.push_back(op);
  return all;
}

uint64_t SendRecvMatcher::progress(const SendRecv& op) const {
  if (op.message.status != Status::pending) return 0;
  uint64_t moved = 0;
  for (const auto& other : in_flight_) {
    if (other->rank == op.rank && other->sending == op.sending) moved = mix(moved, other->message.size);
  }
  return moved;
}

bool SendRecvMatcher::fail_unmatched(SendRecv& op, const Error& error) {
  auto is_op = [&](const auto& entry) { return entry.second.get() == &op; };
  if (op.sending ? !sends_.erase(op.send_id) : !std::erase_if(receives_, is_op)) return false;
  tracker_.finish(op, error);
  return true;
}

void SendRecvMatcher::fail_all(const Error& error) {
  for (const auto& op : in_flight_) {
    if (op->message.status == Status::pending) op->message.link->cancel(op->message);
    tracker_.finish(*op, op->message.ok() ? std::nullopt : std::optional(error));
  }
  in_flight_.clear();
  for (const auto& op : pending()) tracker_.finish(*op, error);
  sends_.clear();
  receives_.clear();
  offers_.clear();
  errors.clear();
}

}  // namespace shoal
