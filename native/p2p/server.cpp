#include "p2p/server.h"

#include "base/buffer.h"

namespace shoal::p2p {
namespace {

// A client no longer counts those that it has cancelled, which may still wait here for their device.
constexpr size_t kMaxOrders = 32 * kMaxRequests;

}  // namespace

void Server::on_note(Header header, std::string_view note) {
  switch (header.kind) {
    case Kind::write:
    case Kind::read:
      return on_request(header, note);
    case Kind::cancel:
      for (Order& order : orders_) {
        if (order.id == header.id) drop(order);
      }
      return;
    case Kind::text:
    case Kind::notification:
      if (text_.append(note).size() > kLargestNotification + kLargestRider) reject_note();
      if (header.kind == Kind::text) return;
      desk_.notifications.push_back(std::exchange(text_, {}));
      return line_.send(Line::begin({Kind::reply, 0, header.id}));
    case Kind::lease:
      return on_lease(header, note);
    default:
      while (header.count-- > 0) leases_.erase(take<uint64_t>(note));
  }
}

void Server::on_request(Header header, std::string_view note) {
  if (header.count == 0 || header.count > CrossMemory::kMaxParts || orders_.size() == kMaxOrders)
    reject_note();
  const Array<Range> ranges(header.count);
  size_t size = 0;
  for (Range& range : ranges) {
    range = take<Range>(note);
    if (!fits(size, range.size, Job::kLargestChunk)) reject_note();
    size += range.size;
  }
  const bool travels_inline = is_inline(header.count, size);
  const std::string_view data = take_bytes(note, travels_inline && header.kind == Kind::write ? size : 0);
  Order& order = orders_.emplace_back(desk_, header);
  bytes_ += order.size = size;
  order.is_inline = travels_inline;
  if (const std::optional<Complaint> complaint = admit(order, ranges.span()))
    return refuse(order, *complaint);
  order.data = data;
  order.notification = note;
  order.cargo.prepare(!order.is_write);
  // Its data may be right behind, and should find its receive.
  if (!order.is_inline) advance(order);
}

std::optional<Complaint> Server::admit(Order& order, std::span<const Range> ranges) {
  const Region* region = nullptr;
  for (uint32_t index = 0; index < ranges.size(); ++index) {
    const Range& range = ranges[index];
    if (!region || region->key != range.key) {
      region = order.pins.emplace_back(desk_.commons.registry.pin(range.key, desk_.commons.news)).get();
      if (!region) return Complaint{Refusal::stale, index};
      if (region->device != order.pins.front().get()->device) return Complaint{Refusal::out_of_bounds, index};
    }
    const Refusal refusal = check_access(range.offset, range.size, region->size,
                                         region->writers == Writers::peers, order.is_write);
    if (refusal != Refusal::none) return Complaint{refusal, index};
    order.cargo.add(*region, range.offset, range.size);
  }
  return {};
}

void Server::refuse(Order& order, Complaint complaint, std::string_view text) {
  std::string note = Line::begin({Kind::refusal, 0, order.id});
  put(note, complaint);
  line_.send(note.append(text.substr(0, kLargestRider)));
  drop(order);
}

void Server::drop(Order& order) {
  // A closed channel discards what is still on its way.
  if (order.phase == Order::Phase::preparing && !order.is_inline)
    line_.link.close(line_.link.open(*line_.peer, order.id));
  order.cargo.stop();
  order.phase = Order::Phase::dropped;
}

bool Server::advance(Order& order) {
  using enum Order::Phase;
  Cargo& cargo = order.cargo;
  if (order.phase == dropped || cargo.is_busy()) return false;
  if (!cargo.failure().empty()) return refuse(order, {Refusal::broken, 0}, cargo.failure()), true;
  if (order.phase == preparing && !order.is_inline) {
    cargo.post(line_, order.id, !order.is_write);
    order.phase = moving;
    return true;
  }
  if (order.phase == moving && cargo.status() == Status::pending) return false;
  if (order.phase == moving && cargo.status() == Status::truncated) {
    return refuse(order, {Refusal::broken, 0}, "its data had the wrong length"), true;
  }
  if (order.phase == moving && (!order.is_write || cargo.status() != Status::done)) return drop(order), true;
  if (order.is_write && order.phase != storing) {
    if (order.is_inline) cargo.unpack(order.data);
    order.phase = storing;
    cargo.store();
    advance(order);
    return true;
  }
  std::string reply = Line::begin({Kind::reply, 0, order.id}, order.is_write ? 0 : order.size);
  if (!order.is_write) cargo.pack(reply);
  line_.send(std::move(reply));
  if (!order.notification.empty()) desk_.notifications.push_back(std::move(order.notification));
  drop(order);
  return true;
}

bool Server::advance() {
  bool moved = false;
  orders_.remove_if([&](Order& order) {
    moved |= advance(order);
    if (order.phase != Order::Phase::dropped || order.cargo.is_busy()) return false;
    bytes_ -= order.size;
    return true;
  });
  return moved;
}

void Server::on_lease(Header header, std::string_view note) {
  std::vector<Grant> grants;
  while (header.count-- > 0) {
    Grant& grant = grants.emplace_back(Grant{.key = take<uint64_t>(note)});
    Pin pin = desk_.commons.registry.pin(grant.key, desk_.commons.news);
    const Region* region = pin.get();
    if (!region || region->device != kHost) continue;
    grant = {grant.key, region->size, region->address, {}, true, region->writers == Writers::peers};
    if (region->registration) grant.start = {region->registration->key, region->registration->start};
    leases_[grant.key].pin = std::move(pin);
  }
  line_.send_each(Kind::grant, grants);
}

void Server::recall() {
  std::vector<uint64_t> keys;
  for (auto& [key, lease] : leases_) {
    if (lease.pin.get()->is_withdrawn && !std::exchange(lease.is_recalled, true)) keys.push_back(key);
  }
  line_.send_each(Kind::recall, keys);
}

}  // namespace shoal::p2p
