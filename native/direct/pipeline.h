// A collective on device memory that crosses hosts. The same range of every block is a *chunk*, which the
// usual algorithms can handle as a call of its own. While one chunk is on the link, the next is copied from
// the device and the previous one back to it.
#pragma once

#include "device/stream.h"
#include "direct/monitor.h"

namespace shoal::direct {

// What the pipelined collectives of a group share. They run one at a time.
struct PipelineBuffers {
  static constexpr size_t kChunk = 8 * MiB;

  explicit PipelineBuffers(const device::Device& device)
      : pinned(device::Memory::pinned(device, 4 * kChunk)), stream(device) {}

  const device::Memory pinned;  // the inputs and the outputs of two chunks
  const device::OwnStream stream;
};

class Pipeline final : public Collective {
 public:
  // The part of the call that crosses hosts.
  struct Step {
    Implementation* run;
    Bytes buffer;
    bool reads_buffer, writes_buffer;
    std::vector<Bytes> inputs, outputs;
    std::function<void(const device::Stream&)> afterwards;  // queues further work on the device
  };

  // It starts when the work that is now in `stream` has run.
  Pipeline(Call call, Step step, const device::Stream& stream, PipelineBuffers& buffers, Monitor& monitor);
  Task start(Context& context, const Topology& topology, Choice& choice) override;

 private:
  Call stage(size_t chunk) const;
  void copy(const Call& staged, size_t chunk, bool is_fetch) const;

  const Step step_;
  PipelineBuffers& buffers_;
  Monitor& monitor_;
  device::Event event_;
  size_t slice_, chunks_;  // A slice is one block's share of a chunk.
};

}  // namespace shoal::direct
