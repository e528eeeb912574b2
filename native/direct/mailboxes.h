// The memory through which some ranks of a host exchange data, and the launch of the kernel that does so.
// src/shoal/device/_protocol.py explains the protocol and its words.
#pragma once

#include "collectives/call.h"
#include "device/stream.h"

namespace shoal::direct {

constexpr size_t kMaxMembers = 16, kMaxLanes = 64, kTile = 32 * KiB;

// One run of the kernel. A member is a rank of this host.
struct Exchange {
  Exchange(size_t members, const Signature& signature)
      : inputs(members), outputs(members), signature(signature) {}

  // What goes to each member, and where each member's data goes. A reduction has only this member's output.
  std::vector<Bytes> inputs, outputs;
  Signature signature;
  bool is_pairwise = false;  // whether each pair of members checks its own sizes
  int divisor = 1;
};

// The place of a set of mailboxes in an arena.
struct Layout {
  static constexpr size_t kHeaders = kMaxMembers * 64;

  size_t stride() const { return kHeaders + senders * tiles * kTile; }
  size_t size() const { return lanes * 2 * stride(); }

  size_t lanes, senders;
  size_t tiles;  // that a lane sends to one member in a round
};

struct Mailboxes {
  // A mailbox is `stride` bytes after the one before, and a slot `pitch` bytes. `control` and `status` belong
  // to the whole group, and `limit` is the timeout in milliseconds.
  void launch(const device::Kernel& kernel, const device::Stream& stream, const Exchange& exchange,
              device::Address control, device::Address status, uint64_t limit) const {
    std::vector<uint64_t> parameters = bases;
    for (const std::vector<Bytes>* blocks : {&exchange.inputs, &exchange.outputs}) {
      for (Bytes block : *blocks) parameters.push_back(reinterpret_cast<uint64_t>(block.data()));
      for (Bytes block : *blocks) parameters.push_back(block.size());
    }
    const auto [kind, count, shape] = std::bit_cast<std::array<uint64_t, 3>>(exchange.signature);
    const size_t pitch = layout.senders > 1 ? layout.tiles * kTile : 0;
    parameters.insert(parameters.end(),
                      {me, member_mask, layout.stride(), pitch, layout.tiles, steps, control, status, limit,
                       kind, count, shape, exchange.is_pairwise, static_cast<uint64_t>(exchange.divisor)});
    kernel.launch(stream, layout.lanes, std::move(parameters));
  }

  Layout layout;
  std::vector<device::Address> bases;  // in each member's arena
  uint64_t me, member_mask;
  device::Address steps;  // of an int32 for each lane
};

}  // namespace shoal::direct
