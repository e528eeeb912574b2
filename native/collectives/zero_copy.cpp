#include "collectives/zero_copy.h"

#include "base/shared_memory.h"

namespace shoal {
namespace {

constexpr size_t kSlicePerThread = 256 * KiB;

// The inputs of all members of a team, as this rank sees them.
class SharedInputs {
 public:
  SharedInputs(Context& context, const Team& team) : context_(context), team_(team), inputs_(team.size()) {}

  // Maps the inputs, where member i's has `size_of(i)` bytes. `own` is empty if this rank's does not qualify.
  Task open(ConstBytes own, auto size_of) {
    Array<SharedAddress> addresses(team_.size());
    co_await share(own.empty() ? SharedAddress() : shared_address_of(own), addresses.span());
    if (!std::ranges::all_of(addresses, &SharedAddress::arena)) co_return;
    bool has_all = true;
    for (int member = 0; member < team_.size() && has_all; ++member) {
      if (member == team_.me) {
        inputs_[member] = {std::shared_ptr<void>(), own.data()};
      } else if (addresses[member].size == size_of(member)) {
        inputs_[member] = map_shared_memory(addresses[member]);
      }
      has_all = inputs_[member] != nullptr;
    }
    Array<bool> answers(team_.size());
    co_await share(has_all, answers.span());
    is_open = std::ranges::all_of(answers, std::identity());
  }

  const std::byte* of(int member) const { return inputs_[member].get(); }

  // Reduces the bytes of all inputs from `offset` on into `to`.
  void reduce(const Reducer& reducer, Bytes to, size_t offset) const {
    SmallArray<const std::byte*, 8> sources(team_.size());
    for (int member = 0; member < team_.size(); ++member) sources[member] = of(member) + offset;
    if (!to.empty()) reduce_in_parallel(context_, reducer, to, sources.span());
  }

  Task barrier() {
    Array<bool> ignored(team_.size());
    co_await share(true, ignored.span());
  }

  // The first barrier lets each rank have its input back. But a rank whose call has failed takes its input
  // back earlier. It then misses the second barrier, so that no rank returns what it has read there.
  Task close() {
    co_await barrier();
    co_await barrier();
  }

  bool is_open = false;  // the same on all members

 private:
  // Gives every member the values of all.
  template <class T>
  Task share(T own, std::span<T> all) {
    SmallArray<Bytes, 8> inputs(all.size()), outputs(all.size());
    for (size_t member = 0; member < all.size(); ++member)
      inputs[member] = bytes_of(own), outputs[member] = bytes_of(all[member]);
    const uint64_t payload_sent = context_.bytes_sent;
    co_await exchange(context_, team_, inputs.span(), outputs.span());
    context_.bytes_sent = payload_sent;
  }

  Context& context_;
  const Team& team_;
  Array<std::shared_ptr<const std::byte>> inputs_;
};

// Whether `buffer` is the block of this rank, or else apart from all blocks.
bool is_own_or_apart(Bytes buffer, Blocks blocks, int me) {
  return buffer.data() == blocks[me].data() || std::ranges::none_of(blocks, [&](Bytes block) {
           return block.data() < buffer.data() + buffer.size() && buffer.data() < block.data() + block.size();
         });
}

// Returns the blocks as one buffer, or nothing unless they are adjacent.
ConstBytes joined(Blocks blocks) {
  size_t size = 0;
  for (Bytes block : blocks) {
    if (block.data() != blocks[0].data() + size) return {};
    size += block.size();
  }
  return {blocks[0].data(), size};
}

}  // namespace

// Each rank reduces one slice of every chunk, and then copies the other slices from the ranks that have them.
Task zero_copy_all_reduce(Context& context, const Topology& topology, const Call& call, Choice& choice,
                          Implementation* otherwise) {
  const Team& team = topology.everyone;
  const Bytes buffer = call.buffer;
  SharedInputs inputs(context, team);
  co_await inputs.open(buffer, [size = buffer.size()](int) { return size; });
  if (!inputs.is_open) co_return co_await otherwise(context, topology, call, choice);
  choice.scale_up = Algorithm::zero_copy;
  const size_t slice =
      std::min(kSlicePerThread * context.threads, round_up(ceil_div(buffer.size(), team.size()), 64));
  for (size_t chunk = 0; chunk < buffer.size(); chunk += slice * team.size()) {
    const auto start_of = [&](int member) { return std::min(chunk + member * slice, buffer.size()); };
    inputs.reduce(call.reducer, clip(buffer, start_of(team.me), slice), start_of(team.me));
    co_await inputs.barrier();
    for (int distance = 1; distance < team.size(); ++distance) {
      const int member = team.shifted(distance);
      const Bytes theirs = clip(buffer, start_of(member), slice);
      co_await copy(context, theirs, {inputs.of(member) + start_of(member), theirs.size()});
    }
  }
  context.bytes_sent += 2 * buffer.size() * (team.size() - 1) / team.size();
  co_await inputs.close();
}

Task zero_copy_reduce_scatter(Context& context, const Topology& topology, const Call& call, Choice& choice,
                              Implementation* otherwise) {
  const Team& team = topology.everyone;
  const Blocks blocks = call.inputs.span();
  const Bytes output = call.buffer;
  const ConstBytes whole = is_own_or_apart(output, blocks, team.me) ? joined(blocks) : ConstBytes();
  SharedInputs inputs(context, team);
  co_await inputs.open(whole, [size = whole.size()](int) { return size; });
  if (!inputs.is_open) co_return co_await otherwise(context, topology, call, choice);
  choice.scale_up = Algorithm::zero_copy;
  const size_t start = blocks[team.me].data() - whole.data(), slice = kSlicePerThread * context.threads;
  for (size_t offset = 0; offset < output.size(); offset += slice) {
    inputs.reduce(call.reducer, clip(output, offset, slice), start + offset);
    co_await context.yield();
  }
  context.bytes_sent += whole.size() - output.size();
  co_await inputs.close();
}

Task zero_copy_all_gather(Context& context, const Topology& topology, const Call& call, Choice& choice,
                          Implementation* otherwise) {
  const Team& team = topology.everyone;
  const Blocks outputs = call.outputs.span();
  const Bytes input = call.buffer;
  SharedInputs inputs(context, team);
  co_await inputs.open(is_own_or_apart(input, outputs, team.me) ? input : Bytes(),
                       [outputs](int member) { return outputs[member].size(); });
  if (!inputs.is_open) co_return co_await otherwise(context, topology, call, choice);
  choice.scale_up = Algorithm::zero_copy;
  for (int distance = 0; distance < team.size(); ++distance) {
    const int member = team.shifted(distance);
    co_await copy(context, outputs[member], {inputs.of(member), outputs[member].size()});
  }
  context.bytes_sent += input.size() * (team.size() - 1);
  co_await inputs.close();
}

}  // namespace shoal
