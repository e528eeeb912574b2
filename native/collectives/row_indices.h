// Loops that compute the index arrays of a dispatch, without checking bounds. They are in C++ because moving
// the rows empties the caches, after which one NumPy call costs more than a whole loop.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace shoal {

using Indices = std::span<int64_t>;

// Copies `given` to `experts` up to the first entry that is no expert and not -1, and returns its index.
inline size_t narrow_experts(std::span<const int64_t> given, int64_t num_experts,
                             std::span<int32_t> experts) {
  size_t at = 0;
  for (; at < given.size() && given[at] >= -1 && given[at] < num_experts; ++at) experts[at] = given[at];
  return at;
}

// Fills a layout's send indices and counts, and returns the number of indices. Each rank has `local` experts.
inline size_t list_sends(std::span<const int32_t> experts, size_t top_k, uint32_t local, Indices send_indices,
                         Indices counts) {
  // Experts are random, so this avoids a branch on them. An expert of -1 counts for a rank after the last.
  const uint32_t ranks = counts.size();
  std::vector<std::pair<uint32_t, uint32_t>> sends(experts.size());  // each rank and token
  std::vector<uint32_t> last_token(ranks + 1, -1);
  size_t total = 0;
  for (uint32_t token = 0; token * top_k < experts.size(); ++token) {
    last_token[ranks] = token;
    for (uint32_t expert : experts.subspan(token * top_k, top_k)) {
      const uint32_t rank = std::min(expert / local, ranks);
      sends[total] = {rank, token};
      total += std::exchange(last_token[rank], token) != token;
    }
  }
  sends.resize(total);
  std::ranges::fill(counts, 0);
  for (const auto& [rank, token] : sends) ++counts[rank];
  std::vector<int64_t> next(ranks);
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  for (const auto& [rank, token] : sends) send_indices[next[rank]++] = token;
  return total;
}

// A token's metadata is `width` numbers: its position, `top_k` experts, and the bits of any weights.
inline void pack_metadata(std::span<const int32_t> experts, std::span<const int32_t> weights, size_t width,
                          size_t top_k, std::span<int32_t> metadata) {
  for (size_t token = 0; token < metadata.size() / width; ++token) {
    int32_t* row = &metadata[token * width];
    row[0] = token;
    std::copy_n(experts.data() + token * top_k, top_k, row + 1);
    if (!weights.empty()) std::copy_n(weights.data() + token * top_k, top_k, row + 1 + top_k);
  }
}

// This rank's experts start at `first`. Writes the local number of each expert in `metadata`, or -1 for
// another rank's, and counts the local ones. Unless `weights` is empty, it gets their weights, with 0 for the
// others.
inline void localize_experts(std::span<const int32_t> metadata, size_t width, size_t top_k, int64_t first,
                             Indices localized, Indices counts, std::span<int32_t> weights) {
  std::ranges::fill(counts, 0);
  for (size_t start = 0, at = 0; start < metadata.size(); start += width) {
    for (size_t slot = start + 1; slot <= start + top_k; ++slot) {
      const size_t number = metadata[slot] - first;
      const int64_t own_mask =
          -static_cast<int64_t>(number < counts.size());  // A branch would be mispredicted.
      if (!weights.empty()) weights[at] = metadata[slot + top_k] & own_mask;
      localized[at++] = number | ~own_mask;
      counts[number & own_mask] -= own_mask;
    }
  }
}

// Gives each entry that is not -1 the `next` free row of its expert, and advances `next`.
inline void assign_rows(Indices experts, Indices next, Indices row_indices) {
  for (size_t entry = 0; entry < experts.size(); ++entry)
    row_indices[entry] = experts[entry] < 0 ? -1 : next[experts[entry]]++;
}

// Where a token's expert lies in a flattened routing map.
struct MapShape {
  size_t top_k, max_tokens, local;

  int64_t index_of(size_t slot, uint32_t expert) const {
    return (expert / local * max_tokens + slot / top_k) * local + expert % local;
  }
};

inline void mark_map_entries(std::span<const int32_t> experts, MapShape shape, std::span<char> map) {
  for (size_t slot = 0; slot < experts.size(); ++slot) {
    if (experts[slot] >= 0) map[shape.index_of(slot, experts[slot])] = 1;
  }
}

// Adds each weight to the sum of its expert's entry. Returns false if an expert is not among the `entries`.
inline bool sum_entry_weights(std::span<const int32_t> experts, std::span<const float> weights,
                              MapShape shape, Indices entries, std::span<float> sums) {
  for (size_t slot = 0; slot < experts.size(); ++slot) {
    if (experts[slot] < 0) continue;
    const int64_t index = shape.index_of(slot, experts[slot]);
    const auto entry = std::ranges::lower_bound(entries, index);
    if (entry == entries.end() || *entry != index) return false;
    sums[entry - entries.begin()] += weights[slot];
  }
  return true;
}

// Lists the token and the expert of each true entry of a routing map, and counts the entries by rank.
inline void list_map_entries(std::span<const char> map, size_t local, Indices tokens, Indices experts,
                             Indices counts) {
  const size_t per_rank = map.size() / counts.size();
  for (size_t rank = 0, found = 0; rank < counts.size(); ++rank) {
    const char *const start = map.data() + rank * per_rank, *const end = start + per_rank;
    counts[rank] = 0;
    for (const char* at = start; (at = static_cast<const char*>(std::memchr(at, 1, end - at))); ++at) {
      tokens[found] = (at - start) / local;
      experts[found++] = (at - start) % local;
      ++counts[rank];
    }
  }
}

}  // namespace shoal
