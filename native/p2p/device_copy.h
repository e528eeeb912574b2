// Copies that a worker queues on a GPU, on the direct path. They go between the GPU and a pinned staging
// buffer, or between the GPU and a peer's memory.
#pragma once

#include <map>

#include "p2p/region.h"

namespace shoal::p2p {

// A worker's streams and pinned buffers. Buffers are reused, so there are only as many as chunks in flight.
struct DeviceQueues {
  struct Queue {
    explicit Queue(const device::Device& device) : stream(device) {}
    std::vector<device::Memory> free_buffers;
    const device::OwnStream stream;
  };

  void synchronize() const;

  std::map<const device::Device*, Queue> by_device;
  size_t running = 0;  // the copies that the worker must keep polling
};

// No method throws. An error ends the copies, and becomes the failure().
class DeviceCopy {
 public:
  // src/shoal/device/_blocks.py reads a table of these.
  struct Block {
    device::Address to, from;
    uint64_t size;
  };

  DeviceCopy(DeviceQueues& queues, const Gpu& gpu) : queues_(queues), gpu_(gpu) {}
  DeviceCopy(const DeviceCopy&) = delete;
  ~DeviceCopy();

  // It has Job::kMaxChunkSize bytes, or none after a failure.
  const device::Memory& staging_buffer();
  void start(std::span<const Block> blocks);
  bool is_busy();
  const std::string& failure() const { return failure_; }

 private:
  DeviceQueues::Queue& queue();
  void take_buffer(device::Memory& buffer);
  void launch(std::span<const Block> blocks);
  void guarded(auto work);

  DeviceQueues& queues_;
  const Gpu& gpu_;
  device::Memory staging_, table_;
  std::optional<device::Event> running_;
  std::string failure_;
};

}  // namespace shoal::p2p
