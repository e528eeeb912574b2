#include "direct/direct_group.h"

namespace shoal::direct {
namespace {

// A pending receive occupies one SM for each lane.
constexpr Layout kChannelLayout{.lanes = 4, .senders = 1, .tiles = 8};
constexpr size_t kStepsSize = kMaxLanes * sizeof(int32_t);

}  // namespace

DirectGroup::DirectGroup(Engine& engine, Group& group, const device::Device& device, Options options)
    : device(device),
      monitor(engine, group, device,
              [&group, this](const Status& status) { return describe_fault(group, monitor, status); }),
      group_(group),
      options_(options),
      event_(device),
      order_(device) {
  if (uses_kernels(topology()) && static_cast<size_t>(topology().local.size()) > kMaxMembers)
    throw Error(Fault::usage, "a host has more than ", kMaxMembers, " ranks of the group");
  if (topology().host_count() > 1) pipeline_buffers_.emplace(device);
}

DirectGroup::~DirectGroup() {
  try {
    close();
  } catch (const Error&) {  // The driver may have shut down already.
  }
}

// ---- The arenas

Layout DirectGroup::collective_layout() const {
  const size_t members = topology().local.size();
  const size_t tiles = options_.buffer_size / (collective_sets() * options_.lanes * 2 * members * kTile);
  return {options_.lanes, members, std::max<size_t>(members > 1 ? tiles : 1, 1)};
}

// An arena has the collectives' mailboxes, and then those of two channels for each member.
size_t DirectGroup::arena_size() const {
  if (!uses_kernels(topology())) return 0;
  const size_t channels = options_.has_channels ? 2 * topology().local.size() : 0;
  return collective_sets() * collective_layout().size() + channels * kChannelLayout.size();
}

Mailboxes DirectGroup::collective_mailboxes(size_t set) const {
  Mailboxes mailboxes{.layout = collective_layout(),
                      .me = static_cast<uint64_t>(topology().local.me),
                      .member_mask = (uint64_t{1} << arenas_.size()) - 1,
                      .steps = control_.address + (1 + set) * kStepsSize};
  for (const device::Memory& arena : arenas_)
    mailboxes.bases.push_back(arena.address + set * mailboxes.layout.size());
  return mailboxes;
}

DirectGroup::Channel& DirectGroup::channel(int member, bool is_outgoing) {
  if (const auto found = channels_.find({member, is_outgoing}); found != channels_.end())
    return found->second;
  const int me = topology().local.me;
  Mailboxes mailboxes{.layout = kChannelLayout,
                      .bases = std::vector<device::Address>(arenas_.size()),
                      .me = static_cast<uint64_t>(me),
                      .member_mask = uint64_t{1} << me | uint64_t{1} << member,
                      .steps = control_.address + (3 + 2 * member + is_outgoing) * kStepsSize};
  const size_t start = collective_sets() * collective_layout().size();
  mailboxes.bases[me] = arenas_[me].address + start + (2 * member + is_outgoing) * kChannelLayout.size();
  mailboxes.bases[member] = arenas_[member].address + start + (2 * me + !is_outgoing) * kChannelLayout.size();
  return channels_.try_emplace({member, is_outgoing}, device, mailboxes).first->second;
}

void DirectGroup::connect(std::vector<device::Memory> arenas) {
  std::lock_guard lock(mutex_);
  arenas_ = std::move(arenas);
  control_ = device::Memory::arena(device, (3 + 2 * kMaxMembers) * kStepsSize);
  for (size_t set = 0; set < collective_sets(); ++set) collectives_.push_back(collective_mailboxes(set));
}

// Each mailbox is used a second time, with other values, since a stale cache would go unnoticed at first.
void DirectGroup::check_itself(Kernels kernels, Duration timeout) {
  std::lock_guard lock(mutex_);
  const size_t members = arenas_.size(), count = (options_.lanes + 1) * kTile / sizeof(float) + 3;
  const size_t size = count * sizeof(float), me = topology().local.me;
  const device::Memory host = device::Memory::pinned(device, size),
                       buffer = device::Memory::arena(device, size);
  self_check_buffers_ = {host, buffer};
  const device::OwnStream stream(device);
  const std::span values(reinterpret_cast<float*>(host.host), count);
  const Bytes whole(reinterpret_cast<std::byte*>(buffer.address), size);
  Exchange sum(members,
               {.operation = operation_named("all_reduce"), .dtype = Dtype::float32, .count = count});
  std::ranges::fill(sum.inputs, whole);
  sum.outputs[me] = whole;
  Exchange shift(members, sum.signature);
  shift.inputs[(me + 1) % members] = shift.outputs[(me + members - 1) % members] = whole;
  for (size_t round = 1; round <= 2; ++round) {
    for (size_t index = 0; index < count; ++index) values[index] = index % 1000 * round + me;
    stream.copy(buffer.address, reinterpret_cast<uintptr_t>(host.host), size);
    launch(collectives_[0], *kernels.reduce, stream, sum, timeout);
    launch(collectives_[0], *kernels.copy, stream, shift, timeout);
    stream.copy(reinterpret_cast<uintptr_t>(host.host), buffer.address, size);
    stream.synchronize();
    monitor.check();
    for (size_t index = 0; index < count; ++index) {
      if (values[index] != index % 1000 * round * members + members * (members - 1) / 2)
        throw Error(Fault::system, "an all_reduce on the GPU gave a wrong result");
    }
  }
}

// ---- Calls

void DirectGroup::launch(const Mailboxes& mailboxes, const device::Kernel& kernel,
                         const device::Stream& stream, const Exchange& exchange, Duration timeout) const {
  mailboxes.launch(kernel, stream, exchange, control_.address, monitor.address(), timeout / 1ms);
}

device::Handle DirectGroup::side_stream_after(device::Handle stream) {
  monitor.check();
  std::lock_guard lock(mutex_);
  if (!side_stream_) side_stream_.emplace(device);
  side_stream_->wait(event_.record({device, stream}));
  return side_stream_->handle;
}

std::shared_ptr<Collective> DirectGroup::issue(Call call, std::byte* scratch, Kernels kernels,
                                               device::Handle handle, Duration timeout) {
  monitor.check();
  const device::Stream stream{device, handle};
  Plan steps = plan(topology(), call, scratch);
  std::lock_guard lock(mutex_);
  if (is_closed_) throw Error(Fault::aborted, "this rank has closed its end", group_.members().on_group());
  if (steps.across && stream.is_capturing())
    throw Error(Fault::usage, "a call on a group that spans hosts cannot be captured in a graph");
  callers_streams_.insert(handle);
  const bool is_captured = order_.run(stream, [&] {
    for (const Exchange& exchange : steps.reductions)
      launch(collectives_[0], *kernels.reduce, stream, exchange, timeout);
    if (steps.copy && !steps.across) launch(collectives_[0], *kernels.copy, stream, *steps.copy, timeout);
  });
  if (is_captured) monitor.note_capture();
  if (!steps.across) return nullptr;
  if (!pipeline_buffers_) pipeline_buffers_.emplace(device);
  if (steps.copy) {
    steps.across->afterwards = [this, kernels, exchange = *steps.copy, timeout](const device::Stream& own) {
      launch(collectives_[1], *kernels.copy, own, exchange, timeout);
    };
  }
  return std::make_shared<Pipeline>(std::move(call), std::move(*steps.across), stream, *pipeline_buffers_,
                                    monitor);
}

const device::Stream& DirectGroup::issue(const SendRecv& op, const device::Kernel& copy,
                                         device::Handle stream, Duration timeout) {
  monitor.check();
  const int member = topology().local.index_of(op.rank);
  std::lock_guard lock(mutex_);
  if (is_closed_) throw Error(Fault::aborted, "this rank has closed its end", group_.members().on_group());
  Exchange exchange(arenas_.size(), {.operation = kSendRecv,
                                     .dtype = op.dtype,
                                     .root = static_cast<int32_t>(op.tag),
                                     .count = op.buffer.size() / info(op.dtype).size});
  (op.sending ? exchange.inputs : exchange.outputs)[member] = op.buffer;
  const Channel& used = channel(member, op.sending);
  used.stream.wait(event_.record({device, stream}));
  launch(used.mailboxes, copy, used.stream, exchange, timeout);
  return used.stream;
}

void DirectGroup::join(device::Handle stream, const device::Event& event) {
  device::Stream{device, stream}.wait(event);
  std::lock_guard lock(mutex_);
  callers_streams_.insert(stream);
}

void DirectGroup::close() {
  std::lock_guard lock(mutex_);
  if (std::exchange(is_closed_, true)) return;
  for (device::Handle stream : callers_streams_) device.release(&device::Driver::synchronize_stream, stream);
  monitor.disarm();
  monitor.stop_kernels();
  channels_.clear();
  side_stream_.reset();
  self_check_buffers_.clear();
  pipeline_buffers_.reset();
  arenas_.clear();
  control_ = {};
}

}  // namespace shoal::direct
