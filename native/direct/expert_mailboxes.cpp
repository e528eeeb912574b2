#include "direct/expert_mailboxes.h"

#include <cstring>

#include "engine/error_text.h"

namespace shoal::direct {
namespace {

// The state has the flag of a failure, and from byte 64 one of these for each rank.
struct alignas(64) Entry {
  uint64_t step = 0;
  device::Address outbox, inbox, next_outbox, next_inbox;
  uint64_t member;  // the rank's bit in Status::gone_mask
};

// Only a failure of the group sets this bit. An exit on another host becomes one in the proxy.
constexpr int kRemote = 63;

std::string value_of(const ExpertMailboxes::Field& field, const Signature& signature) {
  uint64_t value = 0;
  std::memcpy(&value, reinterpret_cast<const char*>(&signature) + field.offset, field.size);
  return value < field.labels.size() ? field.labels[value] : to_text(value);
}

}  // namespace

ExpertMailboxes::ExpertMailboxes(Engine& engine, Group& group, const device::Device& device,
                                 std::vector<Field> fields)
    : engine_(engine),
      group_(group),
      device_(device),
      fields_(std::move(fields)),
      state_(device::Memory::arena(device, (1 + group.topology().size()) * sizeof(Entry))),
      order_(device),
      monitor(engine, group, device, [this](const Status& status) { return describe(status); }) {
  if (group.topology().local.size() > kRemote)
    throw Error(Fault::usage, "a host has more than ", kRemote, " ranks of the group");
}

void ExpertMailboxes::connect(std::vector<device::Memory> arenas, size_t box_size) {
  const Topology& topology = group_.topology();
  arenas_ = std::move(arenas);
  if (topology.host_count() > 1) proxy_.emplace(engine_, group_, device_, box_size);
  std::vector<Entry> entries;
  for (int rank = 0; rank < topology.size(); ++rank) {
    const int me = topology.local.me, member = topology.local.index_of(rank);
    const auto box = [&](bool is_outbox, size_t turn) {
      if (member < 0) return proxy_->address(rank, is_outbox, turn);
      return arenas_[is_outbox ? member : me].address + (2 * (is_outbox ? me : member) + turn) * box_size;
    };
    // Posting swaps both pairs, so the first exchange has turn 0 in both directions.
    entries.push_back({.outbox = box(true, 0),
                       .inbox = box(false, 1),
                       .next_outbox = box(true, 1),
                       .next_inbox = box(false, 0),
                       .member = static_cast<uint64_t>(member < 0 ? kRemote : member)});
  }
  const device::OwnStream stream(device_);
  stream.copy(state() + sizeof(Entry), reinterpret_cast<uintptr_t>(entries.data()),
              entries.size() * sizeof(Entry));
  stream.synchronize();
}

void ExpertMailboxes::disconnect() {
  proxy_.reset();
  arenas_.clear();
}

void ExpertMailboxes::launch(device::Handle handle, std::vector<Launch> launches) {
  monitor.check();
  if (arenas_.empty())
    throw Error(Fault::aborted, "the direct path has no buffers", group_.members().on_group());
  const device::Stream stream{device_, handle};
  const bool is_captured = order_.run(stream, [&] {
    for (Launch& each : launches) each.kernel->launch(stream, each.programs, std::move(each.parameters));
  });
  if (is_captured) monitor.note_capture();
}

Error ExpertMailboxes::describe(const Status& status) const {
  const Membership& members = group_.members();
  const std::string us = members.full_name(members.rank());
  const int64_t found = status.ours.count, limit = status.ours.shape;
  if (status.fault == Status::bad_expert) {
    return Error(Fault::usage, us, " could not dispatch: a token has the expert ", found,
                 ", but the experts are 0 to ", limit - 1, ", and -1 for none");
  }
  if (status.fault == Status::overflow) {
    return Error(Fault::usage, us, " could not dispatch: too many tokens: ", found,
                 " arrive, but there is room for ", limit);
  }
  if (status.fault == Status::not_dispatched)
    return Error(Fault::usage, us, " could not combine: the experts of token ", found,
                 " are not those that were dispatched");

  const int rank = status.culprits, member = group_.topology().local.index_of(rank);
  const std::string activity = value_of(fields_[0], status.ours) + " on the GPU" + members.on_group();
  if (status.fault == Status::timeout) {
    return error_text::timeout(members, status.limit * 1ms, activity,
                               members.names({rank}) + " did not call it on the GPU");
  }
  if (status.fault == Status::gone) return monitor.departure(member, activity);
  for (const Field& field : fields_) {
    const std::string ours = value_of(field, status.ours), theirs = value_of(field, status.theirs);
    if (ours == theirs) continue;
    return Error(Fault::mismatch, "ranks disagree on the ", field.name, " in ", activity, ": ", us, " has ",
                 ours, ", but ", members.full_name(rank), " has ", theirs);
  }
  return Error(Fault::mismatch, "ranks disagree on ", activity);
}

}  // namespace shoal::direct
