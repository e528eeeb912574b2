// The signature check, which runs beside the data of every collective.
//
// It is an all-reduce of a `Summary` over the topology's fixed steps. A rank stops at the first summary whose
// signature differs from its own. So a rank that reaches the end knows that all ranks made the same call.
//
// The splits of an all_to_all differ by rank. Each rank's `balance` adds a hash for each block that it sends,
// and subtracts one for each block that it expects, so the balances sum to zero if all pairs agree. If the
// sum is not zero, all pairs compare their splits, to name the two ranks that differ.
#include "collectives/signature_check.h"

namespace shoal {
namespace {

struct Summary {
  Signature signature;
  uint64_t balance;
};

struct Exchange {
  Summary summary;
  Message message;
};

struct Split {
  uint64_t ours, theirs;
  Message out, in;
};

Task find_mismatched_split(Context& context, const Call& call, std::optional<Mismatch>& mismatch) {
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
    mismatch = Mismatch{rank, call.signature, splits[rank].theirs};
    co_return;
  }
  // This rank's splits fit, so it waits for the error of the pair whose splits do not.
  Message never;
  never.status = Status::cancelled;
  co_await context.wait(never);
}

}  // namespace

Task check_signature(Context& context, const Topology& topology, const Call& call,
                     std::optional<Mismatch>& mismatch) {
  const std::vector<Step>& steps = topology.check_steps;
  SmallArray<Exchange, 4> exchanges(steps.size());
  Summary total{call.signature, call.balance};
  bool receives_posted = false;
  for (size_t index = 0; index < steps.size(); ++index) {
    Exchange& exchange = exchanges[index];
    if (steps[index].kind == Step::send) {
      exchange.summary = total;
      context.send(exchange.message, steps[index].rank, bytes_of(exchange.summary));
      continue;
    }
    // Post all receives at once, so that a later partner's exit is noticed while an earlier one is late.
    for (size_t later = index; !receives_posted && later < steps.size(); ++later) {
      if (steps[later].kind == Step::send) continue;
      context.receive(exchanges[later].message, steps[later].rank, bytes_of(exchanges[later].summary));
    }
    receives_posted = true;
    co_await context.wait(exchange.message);
    if (exchange.summary.signature != call.signature) {
      mismatch = Mismatch{steps[index].rank, exchange.summary.signature, std::nullopt};
      co_return;
    }
    total.balance = exchange.summary.balance + (steps[index].kind == Step::add ? total.balance : 0);
  }
  for (Exchange& exchange : exchanges) co_await context.wait(exchange.message);
  if (total.balance != 0) co_await find_mismatched_split(context, call, mismatch);
}

}  // namespace shoal
