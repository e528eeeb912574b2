// Recursive doubling, along the steps from doubling_steps(). Both partners of a step put the lower rank's
// value first, so they get the same bits. For an average, only the last `add` divides.
#include "collectives/patterns.h"

namespace shoal {

Task doubling_reduce(Context& context, const std::vector<Step>& steps, int rank, Bytes buffer,
                     Reducer reducer) {
  size_t adds_left = std::ranges::count(steps, Step::add, &Step::kind);
  Message out, in;
  for (const Step& step : steps) {
    if (step.kind == Step::send) {
      context.send(out, step.rank, buffer);
      continue;
    }
    if (step.kind == Step::add) {
      context.receive_loan(in, step.rank, buffer.size());
      co_await context.wait(out);
      co_await context.wait(in);
      const std::byte* sources[] = {buffer.data(), in.loan->data};
      if (step.rank < rank) std::swap(sources[0], sources[1]);
      (--adds_left == 0 ? reducer : reducer.partial())(buffer.data(), sources, 2, buffer.size());
    } else {
      co_await context.wait(out);
      context.receive(in, step.rank, buffer);
      co_await context.wait(in);
    }
  }
  co_await context.wait(out);
}

}  // namespace shoal
