// The buffer goes down a tree of one leader per host, and from each leader down a tree of its host's ranks. A
// short buffer uses wide trees, which have few levels. A long buffer uses narrow trees, because a node sends
// it once for each child. A buffer that can keep all hosts busy goes along a chain of hosts (`ring`).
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
  const int leader = std::max(topology.local.index_of(root), 0);
  if (topology.max_per_host > 1) choose(choice.up, Algorithm::tree);
  if (topology.host_count() > 1) {
    choose(choice.out, buffer.size() >= topology.host_count() * MiB ? Algorithm::ring : Algorithm::tree);
  }
  TreeNode node =
      tree_node(topology.local, leader, fanout_of(choice.up, topology.local.size(), is_short ? 8 : 2));
  if (topology.host_count() > 1 && topology.local.me == leader) {
    const int fanout = fanout_of(choice.out, topology.host_count(), is_short ? 4 : 2);
    const TreeNode across = tree_node(topology.leaders_with(root), topology.host_of[root], fanout);
    node.parent = across.parent;
    node.children.insert(node.children.begin(), across.children.begin(), across.children.end());
  }
  // Slices help only where ranks forward them. Otherwise one long message is faster.
  const bool one_level = topology.host_count() == 1 && topology.size() <= 3 && choice.up != Algorithm::ring;
  co_await tree_broadcast(context, node, buffer, one_level ? std::max<size_t>(buffer.size(), 1) : 512 * KiB);
}

}  // namespace shoal
