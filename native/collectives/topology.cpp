#include "collectives/topology.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

namespace shoal {
namespace {

Team team_of(std::vector<int> ranks, int rank) {
  Team team{std::move(ranks)};
  team.me = team.index_of(rank);
  return team;
}

std::vector<Step> check_steps_for(const Topology& topology) {
  const Team& local = topology.local;
  std::vector<Step> steps;
  auto with_the_others = [&](Step::Kind kind) {
    for (int other : local.ranks) {
      if (other != topology.rank) steps.push_back({kind, other});
    }
  };
  if (topology.host_count() == 1 && local.size() <= Topology::kMaxRanksForAllPairs) {
    with_the_others(Step::send);
    with_the_others(Step::add);
  } else if (local.me > 0) {
    steps = {{Step::send, local.ranks[0]}, {Step::replace, local.ranks[0]}};
  } else {
    with_the_others(Step::add);
    steps.insert(steps.end(), topology.rail_steps.begin(), topology.rail_steps.end());
    with_the_others(Step::send);
  }
  return steps;
}

}  // namespace

int Team::index_of(int rank) const {
  const auto found = std::ranges::find(ranks, rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

std::vector<Step> doubling_steps(const Team& team) {
  const int power_of_two = std::bit_floor(team.ranks.size());
  if (team.me >= power_of_two) {
    const int partner = team.ranks[team.me - power_of_two];
    return {{Step::send, partner}, {Step::replace, partner}};
  }
  const bool has_extra = team.me + power_of_two < team.size();
  std::vector<Step> steps;
  if (has_extra) steps.push_back({Step::add, team.ranks[team.me + power_of_two]});
  for (int bit = 1; bit < power_of_two; bit *= 2) {
    steps.push_back({Step::send, team.ranks[team.me ^ bit]});
    steps.push_back({Step::add, team.ranks[team.me ^ bit]});
  }
  if (has_extra) steps.push_back({Step::send, team.ranks[team.me + power_of_two]});
  return steps;
}

TreeNode tree_node(const Team& team, int root, int fanout) {
  const int place = team.shifted(-root);
  auto rank_at = [&](int other) { return team.ranks[(other + root) % team.size()]; };
  TreeNode node;
  if (place > 0) node.parent = rank_at((place - 1) / fanout);
  for (int child = place * fanout + 1; child <= (place + 1) * fanout && child < team.size(); ++child) {
    node.children.push_back(rank_at(child));
  }
  return node;
}

Topology::Topology(const std::vector<int>& host_labels, int own_rank) : rank(own_rank) {
  std::unordered_map<int, int> index_of_label;
  for (int label : host_labels) {
    const auto [entry, is_new] = index_of_label.try_emplace(label, host_count());
    if (is_new) hosts.emplace_back();
    hosts[entry->second].push_back(size());
    host_of.push_back(entry->second);
    everyone.ranks.push_back(size());
  }
  everyone.me = rank;
  local = team_of(hosts[host_of[rank]], rank);
  rails = max_per_host = local.size();
  for (const std::vector<int>& host : hosts) {
    rails = std::min<int>(rails, host.size());
    max_per_host = std::max<int>(max_per_host, host.size());
    by_host.ranks.insert(by_host.ranks.end(), host.begin(), host.end());
  }
  by_host.me = by_host.index_of(rank);
  if (local.me < rails) {
    for (const std::vector<int>& host : hosts) rail.ranks.push_back(host[local.me]);
    rail.me = host_of[rank];
    rail_steps = doubling_steps(rail);
  }
  check_steps = check_steps_for(*this);
}

Team Topology::leaders_with(int root) const {
  std::vector<int> leaders;
  for (const std::vector<int>& host : hosts) leaders.push_back(host[0]);
  leaders[host_of[root]] = root;
  return team_of(std::move(leaders), rank);
}

}  // namespace shoal
