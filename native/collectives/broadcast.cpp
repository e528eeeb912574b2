// The buffer goes down a tree of one leader per host, and from each leader down a tree of its host's ranks. A
// short buffer uses wide trees, which have few levels. A long buffer uses narrow trees, because a rank sends
// it once for each child. A buffer of at least 1 MiB per host is pipelined along a chain of hosts (`ring`).
#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {

namespace {

int fanout_of(Algorithm algorithm, int members, int tree_fanout) {
  return algorithm == Algorithm::ring ? 1 : algorithm == Algorithm::direct ? members : tree_fanout;
}

}  // namespace

Task broadcast(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  const Bytes buffer = call.buffer;
  const int root = call.signature.root;
  const bool is_short = buffer.size() <= 32 * KiB;
  const int leader = std::max(topology.local.index_of(root), 0);  // the root, or else the host's first rank
  if (topology.max_per_host > 1) set_default(choice.scale_up, Algorithm::tree);
  if (topology.host_count() > 1) {
    set_default(choice.scale_out,
                buffer.size() >= topology.host_count() * MiB ? Algorithm::ring : Algorithm::tree);
  }
  TreeNode node =
      tree_node(topology.local, leader, fanout_of(choice.scale_up, topology.local.size(), is_short ? 8 : 2));
  if (topology.host_count() > 1 && topology.local.me == leader) {
    const int fanout = fanout_of(choice.scale_out, topology.host_count(), is_short ? 4 : 2);
    const TreeNode across = tree_node(topology.leaders_with(root), topology.host_of[root], fanout);
    node.parent = across.parent;
    node.children.insert(node.children.begin(), across.children.begin(), across.children.end());
  }
  // Slices help only where ranks forward them. With 2 ranks, or 3 on one host, no tree has a rank that does.
  const bool one_level = topology.size() == 2 || (topology.host_count() == 1 && topology.size() == 3 &&
                                                  choice.scale_up != Algorithm::ring);
  co_await tree_broadcast(context, node, buffer, one_level ? std::max<size_t>(buffer.size(), 1) : 512 * KiB);
}

}  // namespace shoal
