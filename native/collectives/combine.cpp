// Each arrival goes back as one row, summed over its places straight into the link's memory. Tokens are
// finished in order: once all of a token's rows have come, they are summed where they lie, in the order of
// the ranks, so there is no accumulator and timing changes no bit.
#include "collectives/operations.h"
#include "collectives/row_streams.h"
#include "collectives/rows.h"
#include "reduce/reduce.h"

namespace shoal {
namespace {

// The most rows that one rank returns for one token.
size_t longest_run(std::span<const int64_t> tokens) {
  size_t longest = 1;
  for (size_t index = 1, run = 1; index < tokens.size(); ++index)
    longest = std::max(longest, run = tokens[index] == tokens[index - 1] ? run + 1 : 1);
  return longest;
}

class StripCombiner {
 public:
  StripCombiner(Context& context, const Team& team, const RowExchange& job, size_t offset, size_t size)
      : job_(job),
        hop_(job.hop),
        column_(job.columns[0]),
        me_(team.me),
        offset_(offset),
        size_(size),
        sent_(starts_of(hop_.sent_counts)),
        arrivals_(starts_of(hop_.arrival_counts)),
        cursors_(sent_) {
    const size_t on_link = job.is_wide ? wide_size(size) : size, together = longest_run(hop_.sent);
    outs_.reserve(team.size());
    ins_.reserve(team.size());
    for (int rank = 0; rank < team.size(); ++rank) {
      const int to = team.shifted(rank);
      outs_.emplace_back(context, to, arrivals_[to], to == me_ ? 0 : hop_.arrival_counts[to], on_link);
      ins_.emplace_back(context, rank, sent_[rank], rank == me_ ? 0 : hop_.sent_counts[rank], on_link,
                        together);
    }
  }

  bool done() const { return token_ == job_.tokens && std::ranges::all_of(outs_, &RowsOut::done); }

  bool take_turn() {
    bool moved = false;
    for (RowsOut& out : outs_) moved |= send(out);
    for (RowsIn& in : ins_) moved |= in.listen();
    for (size_t left = 2 * RowStream::kMessage / size_; left > 0 && finish_token(); --left) moved = true;
    return moved;
  }

 private:
  std::byte* row(size_t index) const { return column_.rows + index * column_.width + offset_; }

  void add_rows_of(size_t arrival, float weight) {
    hop_.for_each_place(arrival, [&](size_t place) {
      terms_.push_back({row(place), job_.row_weights ? weight * job_.row_weights[place] : weight});
    });
  }

  void sum(Slot to, bool is_wide) {
    sum_rows({job_.dtype, to.data, is_wide, to.streaming, terms_.data(), terms_.size(), size_});
  }

  bool send(RowsOut& out) {
    if (hop_.fanout <= 1 && !job_.row_weights && !job_.is_wide)
      return out.gather([&](size_t arrival) { return row(hop_.fanout ? hop_.places[arrival] : arrival); });
    return out.build([&](size_t arrival, Slot to) {
      terms_.clear();
      add_rows_of(arrival, 1);
      sum(to, job_.is_wide);
    });
  }

  bool is_due(size_t rank, size_t index) const {
    return index < sent_[rank + 1] && static_cast<size_t>(hop_.sent[index]) == token_;
  }

  bool finish_token() {
    if (token_ == job_.tokens) return false;
    const size_t at = token_ * column_.width + offset_;
    terms_.clear();
    for (const std::byte* bias : job_.biases) terms_.push_back({bias + at});
    for (size_t rank = 0; rank < ins_.size(); ++rank) {
      for (size_t index = cursors_[rank]; is_due(rank, index); ++index) {
        const float weight = job_.sent_weights ? job_.sent_weights[index] : 1;
        if (rank == static_cast<size_t>(me_)) {
          add_rows_of(arrivals_[rank] + index - sent_[rank], weight);
        } else if (const std::byte* returned = ins_[rank].find(index)) {
          terms_.push_back({returned, weight, job_.is_wide});
        } else {
          return false;
        }
      }
    }
    sum({column_.tokens + at, job_.tokens * size_ >= kMinToStream}, false);
    for (size_t rank = 0; rank < ins_.size(); ++rank) {
      for (; is_due(rank, cursors_[rank]); ++cursors_[rank]) {
        if (rank != static_cast<size_t>(me_)) ins_[rank].take(1);
      }
    }
    ++token_;
    return true;
  }

  const RowExchange& job_;
  const Hop& hop_;
  const Column column_;
  const int me_;
  const size_t offset_, size_;
  const std::vector<size_t> sent_, arrivals_;  // where each rank's begin
  std::vector<size_t> cursors_;                // each rank's next among those sent
  std::vector<RowsOut> outs_;
  std::vector<RowsIn> ins_;
  std::vector<Term> terms_;
  size_t token_ = 0;
};

Task combine_rows(Context& context, const Team& team, const RowExchange& job) {
  const size_t width = job.columns[0].width;
  for (size_t offset = 0; offset < width; offset += kWidestStrip) {
    StripCombiner strip(context, team, job, offset, std::min(kWidestStrip, width - offset));
    for (bool moved = strip.take_turn(); !strip.done(); moved = strip.take_turn())
      co_await context.pause(moved);
  }
}

}  // namespace

// A call without rows is the exchange of headers that precedes them.
Task combine(Context& context, const Layout& layout, const Call& call, Choice& choice) {
  return call.rows ? combine_rows(context, layout.everyone, *call.rows)
                   : all_to_all(context, layout, call, choice);
}

}  // namespace shoal
