// Each member talks only to its `next` and `previous` neighbour, and sends each byte of the result about
// once. Blocks go round in `rounds` of kTracks slices. Each slice has its own `track`, and is passed on as
// soon as it has come, so the connection stays busy while the next one is worked on.
#include "collectives/patterns.h"

namespace shoal {
namespace {

constexpr size_t kSlice = 256 * KiB;
constexpr size_t kTracks = 16;

struct Track {
  Buffer partial;
  Message out, in;
};

struct Ring {
  Ring(const Team& team, Blocks blocks)
      : team(team),
        blocks(blocks),
        next(team.ranks[team.shifted(1)]),
        previous(team.ranks[team.shifted(-1)]),
        slices(ceil_div(std::ranges::max(blocks, {}, &Bytes::size).size(), kSlice)),
        tracks(std::min(slices, kTracks)) {}

  // Of the block of the member that is `behind` places before this one.
  Bytes slice(int behind, size_t index) const {
    return clip(blocks[team.shifted(-behind)], index * kSlice, kSlice);
  }

  const Team& team;
  const Blocks blocks;
  const int next, previous;
  const size_t slices;
  Array<Track> tracks;
};

}  // namespace

Task ring_reduce(Context& context, const Team& team, Blocks inputs, Bytes output, Reducer reducer) {
  Ring ring(team, inputs);
  auto expect = [&](Track& track, Bytes like) {
    if (!like.empty()) context.receive_loan(track.in, ring.previous, like.size());
  };
  auto begin = [&](Track& track, size_t index) {
    if (!ring.slice(1, index).empty()) context.send(track.out, ring.next, ring.slice(1, index));
    expect(track, ring.slice(2, index));
  };
  for (size_t index = 0; index < ring.tracks.size(); ++index) begin(ring.tracks[index], index);
  for (size_t round = 0; round < ring.slices; round += kTracks) {
    const size_t end = std::min(round + kTracks, ring.slices);
    for (int behind = 2; behind <= team.size(); ++behind) {
      const bool last = behind == team.size();
      for (size_t index = round; index < end; ++index) {
        Track& track = ring.tracks[index - round];
        if (const Bytes own = ring.slice(behind, index); !own.empty()) {
          co_await context.wait(track.in);
          if (!last) co_await context.wait(track.out);
          if (!last && track.partial.size() < own.size()) track.partial = Buffer(own.size());
          const std::byte* const sources[] = {track.in.loan->data, own.data()};
          if (last) {
            reducer(output.data() + index * kSlice, sources, 2, own.size());
          } else {
            reducer.partial()(track.partial.data(), sources, 2, own.size());
            context.send(track.out, ring.next, track.partial.span().first(own.size()));
          }
          track.in.loan.reset();
        }
        if (!last) {
          expect(track, ring.slice(behind + 1, index));
        } else if (index + kTracks < ring.slices) {
          // At once, or the connection would run dry at the end of every round.
          co_await context.wait(track.out);
          begin(track, index + kTracks);
        }
      }
    }
  }
  for (Track& track : ring.tracks) co_await context.wait(track.out);
}

Task ring_gather(Context& context, const Team& team, Blocks blocks) {
  Ring ring(team, blocks);
  for (size_t round = 0; round < ring.slices; round += kTracks) {
    const size_t end = std::min(round + kTracks, ring.slices);
    for (int behind = 0; behind + 1 < team.size(); ++behind) {
      for (size_t index = round; index < end; ++index) {
        Track& track = ring.tracks[index - round];
        co_await context.wait(track.in);
        const Bytes coming = ring.slice(behind + 1, index), going = ring.slice(behind, index);
        if (!coming.empty()) context.receive(track.in, ring.previous, coming);
        co_await context.wait(track.out);
        if (!going.empty()) context.send(track.out, ring.next, going);
      }
    }
  }
  for (Track& track : ring.tracks) {
    co_await context.wait(track.in);
    co_await context.wait(track.out);
  }
}

}  // namespace shoal
