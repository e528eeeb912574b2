// The boxes through which the kernels of expert dispatch reach every rank of a group.
// src/shoal/device/experts/signals.py explains them, and src/shoal/ep/_direct.py sets them up.
#pragma once

#include "direct/call_order.h"
#include "direct/monitor.h"
#include "direct/proxy.h"

namespace shoal::direct {

// One thread at a time may use it, and not under the engine's lock.
class ExpertMailboxes {
 public:
  // A part of the 24 bytes that ranks compare. If there are `labels`, the value is an index into them.
  struct Field {
    std::string name;
    size_t offset, size;
    std::vector<std::string> labels;
  };
  struct Launch {
    const device::Kernel* kernel;
    unsigned programs;
    std::vector<uint64_t> parameters;
  };

  ExpertMailboxes(Engine& engine, Group& group, const device::Device& device, std::vector<Field> fields);

  // `arenas` has one for each rank of this host, with two boxes for each. Kernels look the boxes up in their
  // state, so a captured graph stays valid when larger boxes are connected.
  void connect(std::vector<device::Memory> arenas, size_t box_size);
  // No kernel may be running.
  void disconnect();
  // Queues the kernels on `stream`, after all earlier ones.
  void launch(device::Handle stream, std::vector<Launch> launches);
  device::Address state() const { return state_.address; }

 private:
  Error describe(const Status& status) const;

  Engine& engine_;
  Group& group_;
  const device::Device& device_;
  const std::vector<Field> fields_;
  const device::Memory state_;
  CallOrder order_;
  std::vector<device::Memory> arenas_;
  std::optional<Proxy> proxy_;

 public:
  Monitor monitor;
};

}  // namespace shoal::direct
