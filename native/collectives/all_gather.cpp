// On one host, ranks send each other their blocks directly. Between hosts, long blocks go round a ring in
// host order, so that each block enters a host once.
//
// Short blocks are collected by each host's first rank, its leader. The leaders run Bruck's algorithm: in
// each step, a leader has the blocks of `held` hosts, and sends them to the leader `held` hosts before it. So
// `held` doubles. Scatter/gather lists put every block straight into its place.
#include "collectives/operations.h"
#include "collectives/zero_copy.h"

namespace shoal {
namespace {

constexpr size_t kShortBlock = 16 * KiB;

std::vector<Bytes> blocks_of_hosts(const Topology& topology, Blocks blocks, int first, int count) {
  std::vector<Bytes> list;
  for (int host = first; host < first + count; ++host) {
    for (int rank : topology.hosts[host % topology.host_count()]) list.push_back(blocks[rank]);
  }
  return list;
}

Task through_leaders(Context& context, const Topology& topology, Blocks blocks) {
  const Team &local = topology.local, &leaders = topology.rail;
  Array<Message> messages(std::max(local.size(), 2));
  if (local.me > 0) {
    context.send(messages[0], local.ranks[0], blocks[topology.rank]);
    co_await context.wait(messages[0]);
    context.receive(messages[0], local.ranks[0], blocks);
    co_await context.wait(messages[0]);
    co_return;
  }
  for (int member = 1; member < local.size(); ++member) {
    context.receive(messages[member], local.ranks[member], blocks[local.ranks[member]]);
  }
  for (Message& message : messages) co_await context.wait(message);
  for (int held = 1; held < leaders.size(); held *= 2) {
    const int count = std::min(held, leaders.size() - held);
    const std::vector<Bytes> going = blocks_of_hosts(topology, blocks, leaders.me, count);
    const std::vector<Bytes> coming = blocks_of_hosts(topology, blocks, leaders.me + held, count);
    Message out, in;
    context.send(out, leaders.ranks[leaders.shifted(-held)], Blocks(going));
    context.receive(in, leaders.ranks[leaders.shifted(held)], Blocks(coming));
    co_await context.wait(in);
    co_await context.wait(out);
  }
  for (int member = 1; member < local.size(); ++member)
    context.send(messages[member], local.ranks[member], blocks);
  for (Message& message : messages) co_await context.wait(message);
}

Task with_messages(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  const Bytes input = call.buffer;
  const Blocks outputs = call.outputs.span();
  const bool is_short = max_size(outputs) <= kShortBlock;
  const bool few = topology.size() <= Topology::kMaxRanksForAllPairs;
  SmallArray<Bytes, 8> blocks(topology.size());
  const bool one_host = topology.host_count() == 1;
  const bool all_pairs = topology.size() == 2 || (one_host && (few || !is_short));
  const Algorithm algorithm =
      set_default(one_host ? choice.scale_up : choice.scale_out, all_pairs  ? Algorithm::direct
                                                                 : is_short ? Algorithm::bruck
                                                                            : Algorithm::ring);
  if (!one_host && topology.max_per_host > 1) choice.scale_up = algorithm;  // one algorithm spans both levels
  if (algorithm == Algorithm::direct) {
    std::ranges::fill(blocks, input);
    co_await exchange(context, topology.everyone, blocks.span(), outputs);
    co_return;
  }
  co_await copy(context, outputs[topology.rank], input);
  if (algorithm == Algorithm::bruck) {
    co_await through_leaders(context, topology, outputs);
    co_return;
  }
  for (int index = 0; index < topology.size(); ++index)
    blocks[index] = outputs[topology.by_host.ranks[index]];
  co_await ring_gather(context, topology.by_host, blocks.span());
}

}  // namespace

Task all_gather(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  if (may_be_zero_copy(topology, choice, total_size(call.outputs.span())))
    return zero_copy_all_gather(context, topology, call, choice, with_messages);
  return with_messages(context, topology, call, choice);
}

}  // namespace shoal
