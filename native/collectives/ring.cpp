// Each member talks only to its `next` and `previous` neighbour, and sends each byte of the result about
// once. Blocks are cut into slices, which go round the ring in rounds of kDepth. Each slice is forwarded as
// soon as it has arrived, so the connection stays busy while a member works on the next one.
#include "collectives/patterns.h"

namespace shoal {
namespace {

constexpr size_t kSlicePerThread = 256 * KiB, kDepth = 16;

struct InFlight {
  Buffer partial;
  Message out, in;
};

struct Ring {
  Ring(const Context& context, const Team& team, Blocks blocks)
      : team(team),
        blocks(blocks),
        next(team.ranks[team.shifted(1)]),
        previous(team.ranks[team.shifted(-1)]),
        slice_size(kSlicePerThread * context.threads),
        slices(ceil_div(max_size(blocks), slice_size)),
        flights(std::min(slices, kDepth)) {}

  // A slice of the block of the member that is `behind` places before this one.
  Bytes slice(int behind, size_t index) const {
    return clip(blocks[team.shifted(-behind)], index * slice_size, slice_size);
  }

  const Team& team;
  const Blocks blocks;
  const int next, previous;
  const size_t slice_size, slices;
  Array<InFlight> flights;
};

}  // namespace

Task ring_reduce(Context& context, const Team& team, Blocks inputs, Bytes output, Reducer reducer) {
  Ring ring(context, team, inputs);
  auto expect = [&](InFlight& flight, Bytes like) {
    if (!like.empty()) context.receive_loan(flight.in, ring.previous, like.size());
  };
  auto begin = [&](InFlight& flight, size_t index) {
    if (!ring.slice(1, index).empty()) context.send(flight.out, ring.next, ring.slice(1, index));
    expect(flight, ring.slice(2, index));
  };
  for (size_t index = 0; index < ring.flights.size(); ++index) begin(ring.flights[index], index);
  for (size_t round = 0; round < ring.slices; round += kDepth) {
    const size_t end = std::min(round + kDepth, ring.slices);
    for (int behind = 2; behind <= team.size(); ++behind) {
      const bool last = behind == team.size();
      for (size_t index = round; index < end; ++index) {
        InFlight& flight = ring.flights[index - round];
        if (const Bytes own = ring.slice(behind, index); !own.empty()) {
          co_await context.wait(flight.in);
          if (!last) co_await context.wait(flight.out);
          if (!last && flight.partial.size() < own.size()) flight.partial = Buffer(own.size());
          const std::byte* const sources[] = {flight.in.loan->data, own.data()};
          if (last) {
            reduce_in_parallel(context, reducer, output.subspan(index * ring.slice_size, own.size()),
                               sources);
          } else {
            reduce_in_parallel(context, reducer.partial(), flight.partial.span().first(own.size()), sources);
            context.send(flight.out, ring.next, flight.partial.span().first(own.size()));
          }
          flight.in.loan.reset();
        }
        if (!last) {
          expect(flight, ring.slice(behind + 1, index));
        } else if (index + kDepth < ring.slices) {
          // Start the next round's slice at once, or the connection would be idle at the end of every round.
          co_await context.wait(flight.out);
          begin(flight, index + kDepth);
        }
      }
    }
  }
  for (InFlight& flight : ring.flights) co_await context.wait(flight.out);
}

Task ring_gather(Context& context, const Team& team, Blocks blocks) {
  Ring ring(context, team, blocks);
  for (size_t round = 0; round < ring.slices; round += kDepth) {
    const size_t end = std::min(round + kDepth, ring.slices);
    for (int behind = 0; behind + 1 < team.size(); ++behind) {
      for (size_t index = round; index < end; ++index) {
        InFlight& flight = ring.flights[index - round];
        co_await context.wait(flight.in);
        const Bytes coming = ring.slice(behind + 1, index), going = ring.slice(behind, index);
        if (!coming.empty()) context.receive(flight.in, ring.previous, coming);
        co_await context.wait(flight.out);
        if (!going.empty()) context.send(flight.out, ring.next, going);
      }
    }
  }
  for (InFlight& flight : ring.flights) {
    co_await context.wait(flight.in);
    co_await context.wait(flight.out);
  }
}

}  // namespace shoal
