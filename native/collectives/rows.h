// One `hop` of tokens towards their experts, or back.
//
// In a dispatch, a rank sends some of its `tokens` to each rank. What it gets, in the order of the senders,
// are its `arrivals`, and it copies each to some `places` among its `rows`. A combine is the reverse, with
// sums in place of copies.
#pragma once

#include "collectives/context.h"
#include "collectives/layout.h"
#include "reduce/dtype.h"

namespace shoal {

// The caller vouches for all numbers, and keeps the arrays alive.
struct Hop {
  std::span<const int64_t> sent;  // tokens, by rank and then ascending
  std::span<const int64_t> sent_counts, arrival_counts;
  const int64_t* places = nullptr;  // `fanout` for each arrival, of which some may be -1
  size_t fanout = 0;                // with 0, each arrival is a row

  template <class Visit>
  void for_each_place(size_t arrival, Visit visit) const {
    if (fanout == 0) return visit(arrival);
    for (int64_t place : std::span(places + arrival * fanout, fanout)) {
      if (place >= 0) visit(place);
    }
  }
};

// A tensor on both sides of a hop.
struct Column {
  std::byte *tokens, *rows;
  size_t width;  // in bytes
};

// A byte for each rank, token and expert of that rank, which says whether the token wants the expert.
struct WishLists {
  Bytes sent, received;
  size_t experts = 0;
};

struct RowExchange {
  Hop hop;
  std::vector<Column> columns;  // one in a combine

  // With these, a dispatch learns of its arrivals on the way. Every expert then has rows for all tokens.
  WishLists wishes;

  // Of a combine.
  Dtype dtype = Dtype::uint8;
  size_t tokens = 0;
  const float *row_weights = nullptr, *sent_weights = nullptr;
  std::vector<const std::byte*> biases;
  bool is_wide = false;  // whether sums travel in float32
};

}  // namespace shoal
