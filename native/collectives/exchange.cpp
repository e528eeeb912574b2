// Every member posts all its messages at once, starting with its next neighbour so that no one member gets
// everyone's first. The links' credits bound what is in flight.
#include "collectives/patterns.h"

namespace shoal {

Task copy(Strand& strand, Bytes to, Bytes from) {
  constexpr size_t kSlice = 256 * KiB;
  if (to.data() == from.data()) co_return;
  for (size_t offset = 0; offset < from.size(); offset += kSlice) {
    if (offset > 0) co_await strand.yield();
    const Bytes slice = clip(from, offset, kSlice);
    copy_bytes(to.data() + offset, slice.data(), slice.size(), from.size() >= kLeastToStream);
  }
}

Task exchange(Strand& strand, const Team& team, Blocks inputs, Blocks outputs) {
  Array<Message> messages(2 * (team.size() - 1));
  Message* next = messages.data();
  for (int distance = 1; distance < team.size(); ++distance) {
    const int to = team.shifted(distance), from = team.shifted(-distance);
    if (!inputs[to].empty()) strand.send(*next++, team.ranks[to], inputs[to]);
    if (!outputs[from].empty()) strand.receive(*next++, team.ranks[from], outputs[from]);
  }
  // Unequal sizes are a mismatch, which the group's check reports.
  if (outputs[team.me].size() == inputs[team.me].size())
    co_await copy(strand, outputs[team.me], inputs[team.me]);
  for (Message& message : messages) co_await strand.wait(message);
}

}  // namespace shoal
