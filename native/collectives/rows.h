// The arguments of an expert dispatch or combine. src/shoal/ep/_layout.py computes the index arrays.
//
// Here *token* means a row of a dispatch's input, and *row* a row of its output. A dispatch copies each token
// to its rows on other ranks, and a combine sums those rows back into the token.
#pragma once

#include "collectives/context.h"
#include "collectives/topology.h"
#include "reduce/dtype.h"

namespace shoal {

// The indices are not checked here, and the caller keeps the arrays alive.
struct DispatchLayout {
  std::span<const int64_t> send_indices;  // the tokens to send, by destination rank and then ascending
  std::span<const int64_t> send_counts, recv_counts;
  const int64_t* row_indices = nullptr;  // `fanout` rows for each received token, with -1 for none
  size_t fanout = 0;                     // If it is 0, the i-th received token goes to row i.

  void for_each_row(size_t received, auto visit) const {
    if (fanout == 0) return visit(received);
    for (int64_t row : std::span(row_indices + received * fanout, fanout)) {
      if (row >= 0) visit(row);
    }
  }
};

// A matrix of tokens and the matrix of their rows.
struct TensorPair {
  std::byte *tokens, *rows;
  size_t width;  // in bytes
};

// A routing map has bytes [ranks, max tokens, local experts], which say whether a token goes to an expert.
struct RoutingMaps {
  Bytes sent, received;
  size_t experts = 0;  // It is 0 if there are no maps.
};

struct RowExchange {
  DispatchLayout layout;
  std::vector<TensorPair> pairs;  // A combine has exactly one.
  RoutingMaps maps;               // A low-latency dispatch has these in place of the layout's receiving half.

  // Only a combine uses the rest.
  Dtype dtype = Dtype::uint8;
  size_t num_tokens = 0;
  const float *row_weights = nullptr, *send_weights = nullptr;
  std::vector<const std::byte*> biases;
  bool sends_float32 = false;  // whether partial sums travel in float32
};

}  // namespace shoal
