// The expert dispatch. Links read the tokens in place, and each received token is copied from the link's
// memory to its rows. Every pass of the loop serves each rank once, including this one, so that a token is
// still in the cache when the next rank needs it.
#include "collectives/operations.h"
#include "collectives/row_streams.h"
#include "collectives/rows.h"
#include "reduce/reduce.h"

namespace shoal {
namespace {

// Exchanges the routing maps ahead of the tokens, and derives the layout's receiving half from them.
class MapExchange {
 public:
  MapExchange(Context& context, const Team& team, const RoutingMaps& maps)
      : maps_(maps), ranks_(team.size()), messages_(maps.experts ? 2 * ranks_ : 0) {
    if (maps.experts == 0) return;
    const size_t size = maps.sent.size() / ranks_;
    for (int rank = 0; rank < team.size(); ++rank) {
      const Bytes out = maps.sent.subspan(rank * size, size), in = maps.received.subspan(rank * size, size);
      if (rank == team.me) {
        std::ranges::copy(out, in.begin());
      } else {
        context.send(messages_[2 * rank], rank, out);
        context.receive(messages_[2 * rank + 1], rank, in);
      }
    }
  }

  // Completes `layout` once all maps have arrived, and returns whether it is complete.
  bool complete(DispatchLayout& layout) {
    if (maps_.experts == 0 || !counts_.empty()) return true;
    if (!std::ranges::all_of(messages_, &Message::ok)) return false;
    const size_t experts = maps_.experts, tokens = maps_.received.size() / experts;
    auto experts_of = [&](size_t token) { return maps_.received.subspan(token * experts, experts); };
    for (size_t token = 0; token < tokens; ++token)
      layout.fanout =
          std::max<size_t>(layout.fanout, experts - std::ranges::count(experts_of(token), std::byte{0}));
    counts_.resize(ranks_);
    std::vector<int64_t> filled(experts);
    for (size_t token = 0; token < tokens; ++token) {
      const size_t before = row_indices_.size();
      for (size_t expert = 0; expert < experts; ++expert) {
        if (experts_of(token)[expert] != std::byte{0})
          row_indices_.push_back(expert * tokens + filled[expert]++);
      }
      if (row_indices_.size() == before) continue;
      row_indices_.resize(before + layout.fanout, -1);
      ++counts_[token / (tokens / ranks_)];
    }
    layout.recv_counts = counts_;
    layout.row_indices = row_indices_.data();
    return true;
  }

 private:
  const RoutingMaps& maps_;
  const size_t ranks_;
  Array<Message> messages_;
  std::vector<int64_t> counts_, row_indices_;
};

Task dispatch_tile(Context& context, const Team& team, DispatchLayout& layout, MapExchange& maps,
                   TensorPair pair, size_t size) {
  const std::vector<size_t> send_offsets = offsets_of(layout.send_counts);
  auto token = [&](size_t index) { return pair.tokens + layout.send_indices[index] * pair.width; };
  std::vector<RowSender> senders;
  senders.reserve(team.size());
  for (int distance = 1; distance < team.size(); ++distance) {
    const int rank = team.shifted(distance);
    senders.emplace_back(context, rank, send_offsets[rank], layout.send_counts[rank], size);
  }
  auto send = [&] {
    bool progressed = false;
    for (RowSender& sender : senders) progressed |= sender.send_in_place(token);
    return progressed;
  };
  while (!maps.complete(layout)) co_await context.yield_or_wait(send());

  const std::vector<size_t> recv_offsets = offsets_of(layout.recv_counts);
  std::vector<RowReceiver> receivers;
  receivers.reserve(team.size());
  for (int distance = 1; distance < team.size(); ++distance) {
    const int rank = team.shifted(-distance);
    receivers.emplace_back(context, rank, recv_offsets[rank], layout.recv_counts[rank], size);
  }
  const bool streaming =
      size >= KiB && recv_offsets.back() * std::max<size_t>(layout.fanout, 1) * size >= kMinNonTemporalBytes;
  auto store = [&](size_t received, const std::byte* from) {
    layout.for_each_row(received,
                        [&](size_t row) { copy_bytes(pair.rows + row * pair.width, from, size, streaming); });
  };
  const size_t own = layout.send_counts[team.me];
  for (size_t copied = 0;;) {
    bool progressed = send();
    for (const size_t end = std::min(own, copied + RowStream::kMessageBytes / size); copied < end;
         ++copied, progressed = true)
      store(recv_offsets[team.me] + copied, token(send_offsets[team.me] + copied));
    for (RowReceiver& in : receivers) {
      progressed |= in.poll();
      for (; const std::byte* row = in.find(in.next()); in.consume(), progressed = true)
        store(in.next(), row);
    }
    if (copied == own && std::ranges::all_of(senders, &RowSender::done) &&
        std::ranges::all_of(receivers, &RowReceiver::done))
      break;
    co_await context.yield_or_wait(progressed);
  }
}

Task dispatch_rows(Context& context, const Team& team, const RowExchange& exchange) {
  DispatchLayout layout = exchange.layout;
  MapExchange maps(context, team, exchange.maps);
  for (const auto [tokens, rows, width] : exchange.pairs) {
    for (size_t offset = 0; offset < width; offset += kMaxTileBytes) {
      const TensorPair tile{tokens + offset, rows + offset, width};
      co_await dispatch_tile(context, team, layout, maps, tile, std::min(kMaxTileBytes, width - offset));
    }
  }
}

}  // namespace

// A call without rows is the exchange of headers that precedes them.
Task dispatch(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  return call.rows ? dispatch_rows(context, topology.everyone, *call.rows)
                   : all_to_all(context, topology, call, choice);
}

}  // namespace shoal
