// The expert combine. A rank sums the rows of each token that it received in the dispatch, and sends that
// partial sum back. The token's owner waits for all partial sums of its next token, and adds them in rank
// order, straight from the links' memory. So no accumulator is needed, and timing changes no result.
#include "collectives/operations.h"
#include "collectives/row_streams.h"
#include "collectives/rows.h"
#include "reduce/reduce.h"

namespace shoal {
namespace {

// Returns the largest number of rows that one rank sends back for one token.
size_t longest_run(std::span<const int64_t> tokens) {
  size_t longest = 1;
  for (size_t index = 1, run = 1; index < tokens.size(); ++index)
    longest = std::max(longest, run = tokens[index] == tokens[index - 1] ? run + 1 : 1);
  return longest;
}

class TileCombiner {
 public:
  TileCombiner(Context& context, const Team& team, const RowExchange& exchange, size_t offset, size_t size)
      : exchange_(exchange),
        layout_(exchange.layout),
        pair_(exchange.pairs[0]),
        me_(team.me),
        offset_(offset),
        size_(size),
        send_offsets_(offsets_of(layout_.send_counts)),
        recv_offsets_(offsets_of(layout_.recv_counts)),
        cursors_(send_offsets_) {
    const size_t on_link = exchange.sends_float32 ? wide_size(size) : size,
                 window = longest_run(layout_.send_indices);
    senders_.reserve(team.size());
    receivers_.reserve(team.size());
    for (int rank = 0; rank < team.size(); ++rank) {
      const int to = team.shifted(rank);
      senders_.emplace_back(context, to, recv_offsets_[to], to == me_ ? 0 : layout_.recv_counts[to], on_link);
      receivers_.emplace_back(context, rank, send_offsets_[rank], rank == me_ ? 0 : layout_.send_counts[rank],
                              on_link, window);
    }
  }

  bool done() const {
    return token_ == exchange_.num_tokens && std::ranges::all_of(senders_, &RowSender::done);
  }

  bool progress() {
    bool progressed = false;
    for (RowSender& out : senders_) progressed |= send(out);
    for (RowReceiver& in : receivers_) progressed |= in.poll();
    for (size_t left = 2 * RowStream::kMessageBytes / size_; left > 0 && finish_token(); --left)
      progressed = true;
    return progressed;
  }

 private:
  std::byte* row(size_t index) const { return pair_.rows + index * pair_.width + offset_; }

  void add_rows_of(size_t received, float weight) {
    layout_.for_each_row(received, [&](size_t index) {
      terms_.push_back({row(index), exchange_.row_weights ? weight * exchange_.row_weights[index] : weight});
    });
  }

  void sum(Slot to, bool is_float32) {
    sum_rows({exchange_.dtype, to.data, is_float32, to.streaming, terms_.data(), terms_.size(), size_});
  }

  bool send(RowSender& out) {
    if (layout_.fanout <= 1 && !exchange_.row_weights && !exchange_.sends_float32)
      return out.send_in_place(
          [&](size_t received) { return row(layout_.fanout ? layout_.row_indices[received] : received); });
    return out.send_filled([&](size_t received, Slot to) {
      terms_.clear();
      add_rows_of(received, /*weight=*/1);
      sum(to, exchange_.sends_float32);
    });
  }

  bool is_current_token(size_t rank, size_t index) const {
    return index < send_offsets_[rank + 1] && static_cast<size_t>(layout_.send_indices[index]) == token_;
  }

  bool finish_token() {
    if (token_ == exchange_.num_tokens) return false;
    const size_t at = token_ * pair_.width + offset_;
    terms_.clear();
    for (const std::byte* bias : exchange_.biases) terms_.push_back({bias + at});
    for (size_t rank = 0; rank < receivers_.size(); ++rank) {
      for (size_t index = cursors_[rank]; is_current_token(rank, index); ++index) {
        const float weight = exchange_.send_weights ? exchange_.send_weights[index] : 1;
        if (rank == static_cast<size_t>(me_)) {
          add_rows_of(recv_offsets_[rank] + index - send_offsets_[rank], weight);
        } else if (const std::byte* returned = receivers_[rank].find(index)) {
          terms_.push_back({returned, weight, exchange_.sends_float32});
        } else {
          return false;
        }
      }
    }
    sum({pair_.tokens + at, exchange_.num_tokens * size_ >= kMinNonTemporalBytes}, /*is_float32=*/false);
    for (size_t rank = 0; rank < receivers_.size(); ++rank) {
      for (; is_current_token(rank, cursors_[rank]); ++cursors_[rank]) {
        if (rank != static_cast<size_t>(me_)) receivers_[rank].consume();
      }
    }
    ++token_;
    return true;
  }

  const RowExchange& exchange_;
  const DispatchLayout& layout_;
  const TensorPair pair_;
  const int me_;
  const size_t offset_, size_;
  const std::vector<size_t> send_offsets_, recv_offsets_;
  std::vector<size_t> cursors_;  // for each rank, its next position in the send indices
  std::vector<RowSender> senders_;
  std::vector<RowReceiver> receivers_;
  std::vector<Term> terms_;
  size_t token_ = 0;
};

Task combine_rows(Context& context, const Team& team, const RowExchange& exchange) {
  const size_t width = exchange.pairs[0].width;
  for (size_t offset = 0; offset < width; offset += kMaxTileBytes) {
    TileCombiner tile(context, team, exchange, offset, std::min(kMaxTileBytes, width - offset));
    for (bool progressed = tile.progress(); !tile.done(); progressed = tile.progress())
      co_await context.yield_or_wait(progressed);
  }
}

}  // namespace

// A call without rows is the exchange of headers that precedes them.
Task combine(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  return call.rows ? combine_rows(context, topology.everyone, *call.rows)
                   : all_to_all(context, topology, call, choice);
}

}  // namespace shoal
