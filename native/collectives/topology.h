// Which ranks share a host, and the rings, trees and partners that algorithms derive from that.
#pragma once

#include <cstddef>
#include <vector>

namespace shoal {

// Some of a group's ranks, in the order that an algorithm uses. A *member* is an index into `ranks`. `me` is
// this rank's index, or -1 if it is not in the team.
struct Team {
  std::vector<int> ranks;
  int me = -1;

  int size() const { return static_cast<int>(ranks.size()); }
  // The index `distance` places after this rank's, round the ring.
  int shifted(int distance) const {
    int index = me + distance;  // Short calls would notice a division.
    while (index < 0) index += size();
    while (index >= size()) index -= size();
    return index;
  }
  int index_of(int rank) const;
};

// One step of a rank in an all-reduce over a team.
struct Step {
  enum Kind {
    send,
    add,      // combine what `rank` sends with this rank's value
    replace,  // take what `rank` sends as the result
  } kind;
  int rank;
};

// Recursive doubling. Each member past the largest power of two sends its value to a partner, and gets the
// result from it.
std::vector<Step> doubling_steps(const Team& team);

struct TreeNode {
  int parent = -1;  // -1 at the root
  std::vector<int> children;
};

// This rank's place in a tree with `fanout` children per node, under the member at index `root`.
TreeNode tree_node(const Team& team, int root, int fanout);

// A *rail* is the ranks with the same local index on every host. The smallest host decides the number of
// rails. Each carries a part of the traffic between hosts, which spreads it over cores and connections.
struct Topology {
  // Up to this many ranks of a host may all talk to each other for a short message.
  static constexpr int kMaxRanksForAllPairs = 8;

  // Ranks with equal `host_labels` share a host.
  Topology(const std::vector<int>& host_labels, int rank);

  int size() const { return everyone.size(); }
  int host_count() const { return static_cast<int>(hosts.size()); }
  // One rank per host: `root` on its own host, and the first rank on the others.
  Team leaders_with(int root) const;

  int rank;
  std::vector<int> host_of;
  std::vector<std::vector<int>> hosts;  // the ranks of each host
  int rails;
  int max_per_host;

  Team everyone;
  Team by_host;  // everyone, sorted by host
  Team local;    // the ranks of this host
  Team rail;     // this rank's rail, or empty if it is on none
  std::vector<Step> rail_steps;
  // The steps of the signature check. They depend on nothing that ranks can disagree on.
  std::vector<Step> check_steps;
};

}  // namespace shoal
