// Links read the tokens where they lie, and each arrival is copied from the link's memory to its places. A
// `turn` serves every rank once, the own included, so a token is still in the cache when the next rank needs
// it.
#include "collectives/operations.h"
#include "collectives/row_streams.h"
#include "collectives/rows.h"
#include "reduce/reduce.h"

namespace shoal {
namespace {

// Sends the wish lists ahead of the rows, and works out the receiving half of the hop from those that come.
class Wishes {
 public:
  Wishes(Context& context, const Team& team, const WishLists& lists)
      : lists_(lists), ranks_(team.size()), messages_(lists.experts ? 2 * ranks_ : 0) {
    if (lists.experts == 0) return;
    const size_t size = lists.sent.size() / ranks_;
    for (int rank = 0; rank < team.size(); ++rank) {
      const Bytes out = lists.sent.subspan(rank * size, size), in = lists.received.subspan(rank * size, size);
      if (rank == team.me) {
        std::ranges::copy(out, in.begin());
      } else {
        context.send(messages_[2 * rank], rank, out);
        context.receive(messages_[2 * rank + 1], rank, in);
      }
    }
  }

  // Whether `hop` is complete.
  bool settle(Hop& hop) {
    if (lists_.experts == 0 || !counts_.empty()) return true;
    if (!std::ranges::all_of(messages_, &Message::ok)) return false;
    const size_t experts = lists_.experts, tokens = lists_.received.size() / experts;
    auto wishes_of = [&](size_t token) { return lists_.received.subspan(token * experts, experts); };
    for (size_t token = 0; token < tokens; ++token)
      hop.fanout = std::max<size_t>(hop.fanout, experts - std::ranges::count(wishes_of(token), std::byte{0}));
    counts_.resize(ranks_);
    std::vector<int64_t> filled(experts);
    for (size_t token = 0; token < tokens; ++token) {
      const size_t before = places_.size();
      for (size_t expert = 0; expert < experts; ++expert) {
        if (wishes_of(token)[expert] != std::byte{0}) places_.push_back(expert * tokens + filled[expert]++);
      }
      if (places_.size() == before) continue;
      places_.resize(before + hop.fanout, -1);
      ++counts_[token / (tokens / ranks_)];
    }
    hop.arrival_counts = counts_;
    hop.places = places_.data();
    return true;
  }

 private:
  const WishLists& lists_;
  const size_t ranks_;
  Array<Message> messages_;
  std::vector<int64_t> counts_, places_;
};

Task dispatch_strip(Context& context, const Team& team, Hop& hop, Wishes& wishes, Column column,
                    size_t size) {
  const std::vector<size_t> sent = starts_of(hop.sent_counts);
  auto token = [&](size_t index) { return column.tokens + hop.sent[index] * column.width; };
  std::vector<RowsOut> outs;
  outs.reserve(team.size());
  for (int distance = 1; distance < team.size(); ++distance) {
    const int rank = team.shifted(distance);
    outs.emplace_back(context, rank, sent[rank], hop.sent_counts[rank], size);
  }
  auto send = [&] {
    bool moved = false;
    for (RowsOut& out : outs) moved |= out.gather(token);
    return moved;
  };
  while (!wishes.settle(hop)) co_await context.pause(send());

  const std::vector<size_t> arrivals = starts_of(hop.arrival_counts);
  std::vector<RowsIn> ins;
  ins.reserve(team.size());
  for (int distance = 1; distance < team.size(); ++distance) {
    const int rank = team.shifted(-distance);
    ins.emplace_back(context, rank, arrivals[rank], hop.arrival_counts[rank], size);
  }
  const bool streaming =
      size >= KiB && arrivals.back() * std::max<size_t>(hop.fanout, 1) * size >= kMinToStream;
  auto place = [&](size_t arrival, const std::byte* from) {
    hop.for_each_place(
        arrival, [&](size_t row) { copy_bytes(column.rows + row * column.width, from, size, streaming); });
  };
  const size_t own = hop.sent_counts[team.me];
  for (size_t kept = 0;;) {
    bool moved = send();
    for (const size_t end = std::min(own, kept + RowStream::kMessage / size); kept < end;
         ++kept, moved = true)
      place(arrivals[team.me] + kept, token(sent[team.me] + kept));
    for (RowsIn& in : ins) {
      moved |= in.listen();
      for (; const std::byte* row = in.find(in.next()); in.take(1), moved = true) place(in.next(), row);
    }
    if (kept == own && std::ranges::all_of(outs, &RowsOut::done) && std::ranges::all_of(ins, &RowsIn::done))
      break;
    co_await context.pause(moved);
  }
}

Task dispatch_rows(Context& context, const Team& team, const RowExchange& job) {
  Hop hop = job.hop;
  Wishes wishes(context, team, job.wishes);
  for (const auto [tokens, rows, width] : job.columns) {
    for (size_t offset = 0; offset < width; offset += kWidestStrip) {
      const Column strip{tokens + offset, rows + offset, width};
      co_await dispatch_strip(context, team, hop, wishes, strip, std::min(kWidestStrip, width - offset));
    }
  }
}

}  // namespace

// A call without rows is the exchange of headers that precedes them.
Task dispatch(Context& context, const Layout& layout, const Call& call, Choice& choice) {
  return call.rows ? dispatch_rows(context, layout.everyone, *call.rows)
                   : all_to_all(context, layout, call, choice);
}

}  // namespace shoal
