// Each member of the team posts all its messages at once. It starts with the next member, so that the members
// do not all send to the same one first. The links' flow control limits the bytes in flight.
#include "collectives/patterns.h"

namespace shoal {

Task copy(Context& context, Bytes to, ConstBytes from) {
  const size_t slice = 256 * KiB * context.threads;
  if (to.data() == from.data()) co_return;
  for (size_t start = 0; start < from.size(); start += slice) {
    if (start > 0) co_await context.yield();
    for_parts_in_parallel(context.threads, std::min(slice, from.size() - start),
                          [&](size_t, size_t offset, size_t size) {
                            copy_bytes(to.data() + start + offset, from.data() + start + offset, size,
                                       from.size() >= kMinNonTemporalBytes);
                          });
  }
}

Task exchange(Context& context, const Team& team, Blocks inputs, Blocks outputs) {
  SmallArray<Message, 2> messages(2 * (team.size() - 1));
  Message* next = messages.data();
  for (int distance = 1; distance < team.size(); ++distance) {
    const int to = team.shifted(distance), from = team.shifted(-distance);
    if (!inputs[to].empty()) {
      next->is_awaited = outputs[to].empty();
      context.send(*next++, team.ranks[to], inputs[to]);
    }
    if (!outputs[from].empty()) context.receive(*next++, team.ranks[from], outputs[from]);
  }
  // Unequal sizes are a mismatch, which the signature check reports.
  if (outputs[team.me].size() == inputs[team.me].size())
    co_await copy(context, outputs[team.me], inputs[team.me]);
  for (Message& message : messages) co_await context.wait(message);
}

}  // namespace shoal
