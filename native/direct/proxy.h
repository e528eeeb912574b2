// Carries expert dispatch between hosts. To a kernel, a rank of another host looks like one of its own,
// except that the boxes are in pinned memory. An outbox's header is then a command: once its flag is set, the
// proxy sends the box over the group's link, and the peer's proxy sets the flag of the inbox when all has
// arrived.
#pragma once

#include <thread>

#include "device/memory.h"
#include "engine/engine.h"

namespace shoal::direct {

// The start of a box. src/shoal/device/experts/signals.py has the same layout.
struct Header {
  uint32_t flag, unused;
  std::array<uint64_t, 3> signature;
  uint64_t size;  // of what follows the header
  uint64_t tokens, rows_at, padding;
};

class Proxy {
 public:
  Proxy(Engine& engine, Group& group, const device::Device& device, size_t box_size);
  Proxy(const Proxy&) = delete;
  // Finishes the exchange that the kernels have begun, or fails the group if a peer does not take part.
  ~Proxy();

  // The device's address of a box for a rank of another host. Exchanges use `turn` 0 and 1 alternately.
  device::Address address(int rank, bool is_outbox, size_t turn) const;

 private:
  class Transmission;

  size_t offset(size_t peer, bool is_outbox, size_t turn) const;
  Header& header(size_t peer, bool is_outbox, size_t turn) const;
  bool is_posted(uint32_t step, size_t turn) const;
  bool transmit(uint32_t step, size_t turn);
  void run();

  Engine& engine_;
  Group& group_;
  const size_t box_size_;
  const std::vector<int> peers_;
  const device::Memory boxes_;
  std::atomic<bool> should_stop_ = false;
  std::thread thread_;
};

}  // namespace shoal::direct
