// The check that runs beside every collective's data. It is an all-reduce of a `ballot` over the layout's
// fixed steps, in which a rank passes on only what matched its own signature. So whoever gets to the end has
// heard, through others, from everyone. The ballots' balances add up on the way; only if the sum is not zero
// do all pairs compare their splits, to name the two that differ.
#include "collectives/agreement.h"

namespace shoal {
namespace {

struct Ballot {
  Signature signature;
  uint64_t balance;
};

struct Exchange {
  Ballot ballot;
  Message message;
};

struct Split {
  uint64_t ours, theirs;
  Message out, in;
};

Task find_uneven_split(Context& context, const Call& call, std::optional<Dispute>& dispute) {
  const int ranks = call.inputs.size();
  Array<Split> splits(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    splits[rank].ours = call.inputs[rank].size();
    context.receive(splits[rank].in, rank, bytes_of(splits[rank].theirs));
    context.send(splits[rank].out, rank, bytes_of(splits[rank].ours));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    co_await context.wait(splits[rank].in);
    if (splits[rank].theirs == call.outputs[rank].size()) continue;
    dispute = Dispute{rank, call.signature, splits[rank].theirs};
    co_return;
  }
  Message never;
  never.status = Status::cancelled;
  co_await context.wait(never);
}

}  // namespace

Task agree(Context& context, const Layout& layout, const Call& call, std::optional<Dispute>& dispute) {
  const std::vector<Step>& steps = layout.check_steps;
  Array<Exchange> exchanges(steps.size());
  Ballot total{call.signature, call.balance};
  bool listening = false;
  for (size_t index = 0; index < steps.size(); ++index) {
    Exchange& exchange = exchanges[index];
    if (steps[index].kind == Step::send) {
      exchange.ballot = total;
      context.send(exchange.message, steps[index].rank, bytes_of(exchange.ballot));
      continue;
    }
    // All at once, so that a later partner's exit is noticed while an earlier one is late.
    for (size_t later = index; !listening && later < steps.size(); ++later) {
      if (steps[later].kind == Step::send) continue;
      context.receive(exchanges[later].message, steps[later].rank, bytes_of(exchanges[later].ballot));
    }
    listening = true;
    co_await context.wait(exchange.message);
    if (exchange.ballot.signature != call.signature) {
      dispute = Dispute{steps[index].rank, exchange.ballot.signature, std::nullopt};
      co_return;
    }
    total.balance = exchange.ballot.balance + (steps[index].kind == Step::add ? total.balance : 0);
  }
  for (Exchange& exchange : exchanges) co_await context.wait(exchange.message);
  if (total.balance != 0) co_await find_uneven_split(context, call, dispute);
}

}  // namespace shoal
