// Each host reduces on its `leader`, which on the root's host is the root. The leaders then reduce up a
// binary tree, chunk by chunk so that its levels overlap. Only the root's buffer changes.
#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {

Task reduce(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  const Bytes buffer = call.buffer;
  const Reducer& reducer = call.reducer;
  const int root = call.signature.root;
  constexpr size_t kChunk = 512 * KiB;
  if (topology.size() == 1) co_return;
  if (topology.max_per_host > 1) choice.scale_up = Algorithm::direct;
  const Team& local = topology.local;
  const int leader = std::max(local.index_of(root), 0);
  SmallArray<Bytes, 8> to_leader(local.size());
  if (topology.host_count() == 1) {
    to_leader[leader] = buffer;
    co_await direct_reduce(context, local, to_leader.span(), buffer, reducer);
    co_return;
  }

  const bool leads = local.me == leader, is_root = topology.rank == root;
  const int fanout = set_default(choice.scale_out, Algorithm::tree) == Algorithm::ring ? 1 : 2;
  const TreeNode node =
      leads ? tree_node(topology.leaders_with(root), topology.host_of[root], fanout) : TreeNode();
  const Buffer scratch(leads && !is_root ? std::min(kChunk, buffer.size()) : 0);
  Array<Message> in(node.children.size());
  Message out;
  for (size_t offset = 0; offset < buffer.size(); offset += kChunk) {
    Bytes sum = clip(buffer, offset, kChunk);
    const Bytes result = is_root ? sum : clip(scratch.span(), 0, sum.size());
    for (size_t child = 0; child < in.size(); ++child) {
      context.receive_loan(in[child], node.children[child], sum.size());
    }
    if (local.size() > 1) {
      to_leader[leader] = sum;
      co_await direct_reduce(context, local, to_leader.span(), result, reducer.partial());
      sum = result;
    }
    for (Message& message : in) co_await context.wait(message);
    if (in.size() > 0) {
      const std::byte* const sources[] = {sum.data(), in[0].loan->data, in[in.size() - 1].loan->data};
      (is_root ? reducer : reducer.partial())(result.data(), sources, 1 + in.size(), sum.size());
      sum = result;
    }
    if (node.parent >= 0) context.send(out, node.parent, sum);
    co_await context.wait(out);
  }
}

}  // namespace shoal
