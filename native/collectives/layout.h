#pragma once

#include <cstddef>
#include <vector>

namespace shoal {

// Some of a group's ranks, in the order an algorithm uses. `me` is this rank's index, or -1.
struct Team {
  std::vector<int> ranks;
  int me = -1;

  int size() const { return static_cast<int>(ranks.size()); }
  // The index `distance` places after this rank's, round the ring.
  int shifted(int distance) const { return ((me + distance) % size() + size()) % size(); }
  int index_of(int rank) const;
};

// One rank's part in combining a value over a team.
struct Step {
  enum Kind {
    send,
    add,      // combine what `rank` sends with the own value
    replace,  // take what `rank` sends as the result
  } kind;
  int rank;
};

// Recursive doubling. Members past the largest power of two are stood in for by a partner.
std::vector<Step> doubling_steps(const Team& team);

struct TreeNode {
  int parent = -1;
  std::vector<int> children;
};

// This rank's place in a tree with `fanout` children per node, under the member at index `root`.
TreeNode tree_node(const Team& team, int root, int fanout);

// Which ranks share a host. The first `rails` ranks of every host also work across hosts, each with its
// counterparts, so that several cores and connections serve the network.
struct Layout {
  // Up to this many ranks of a host may all talk to each other for a short message.
  static constexpr int kMaxForAllPairs = 8;

  // Ranks with equal `host_labels` share a host.
  Layout(const std::vector<int>& host_labels, int rank);

  int size() const { return everyone.size(); }
  int host_count() const { return static_cast<int>(hosts.size()); }
  // One rank per host: `root` for its own, else the first.
  Team leaders_with(int root) const;

  int rank;
  std::vector<int> host_of;
  std::vector<std::vector<int>> hosts;
  int rails;
  int max_per_host;

  Team everyone;
  Team by_host;  // everyone, a host's ranks together
  Team local;
  Team rail;  // the ranks with this one's local index; empty beyond `rails`
  std::vector<Step> rail_steps;
  // With whom every collective's signature is checked. It depends on nothing that ranks can disagree on.
  std::vector<Step> check_steps;
};

}  // namespace shoal
