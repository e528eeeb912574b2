#include "direct/pipeline.h"

namespace shoal::direct {
namespace {

// The driver offers no descriptor to sleep on, so this polls.
Task wait(Context& context, const device::Event& event) {
  while (!event.is_done()) co_await context.yield();
}

// A cancelled call must leave its buffers alone, so it waits for the copies that it has queued.
struct Cancellation {
  ~Cancellation() {
    if (is_finished) return;
    monitor.stop_kernels();
    stream.device.release(&device::Driver::synchronize_stream, stream.handle);
  }

  Monitor& monitor;
  const device::Stream& stream;
  bool is_finished = false;
};

}  // namespace

Pipeline::Pipeline(Call call, Step step, const device::Stream& stream, PipelineBuffers& buffers,
                   Monitor& monitor)
    : Collective(std::move(call)),
      step_(std::move(step)),
      buffers_(buffers),
      monitor_(monitor),
      event_(stream.device) {
  // A rank whose tensors are on the host would cut them differently.
  this->call.signature.shape = mix(this->call.signature.shape, PipelineBuffers::kChunk);
  slice_ =
      PipelineBuffers::kChunk / std::max({step_.inputs.size(), step_.outputs.size(), size_t{1}}) / 64 * 64;
  size_t longest = step_.buffer.size();
  for (const std::vector<Bytes>* blocks : {&step_.inputs, &step_.outputs}) {
    for (Bytes block : *blocks) longest = std::max(longest, block.size());
  }
  chunks_ = ceil_div(longest, slice_);
  event_.record(stream);
}

// Returns the call for one chunk, in pinned memory.
Call Pipeline::stage(size_t chunk) const {
  std::byte* const inputs = buffers_.pinned.host + chunk % 2 * 2 * PipelineBuffers::kChunk;
  std::byte* const outputs = inputs + PipelineBuffers::kChunk;
  const auto stage_one = [&](Bytes block, std::byte* at) {
    return Bytes(at, clip(block, chunk * slice_, slice_).size());
  };
  const auto stage_all = [&](const std::vector<Bytes>& blocks, std::byte* at) {
    Array<Bytes> staged(blocks.size());
    for (size_t index = 0; index < blocks.size(); ++index)
      staged[index] = stage_one(blocks[index], at + index * slice_);
    return staged;
  };
  return {.signature = call.signature,
          .buffer = stage_one(step_.buffer, step_.reads_buffer ? inputs : outputs),
          .inputs = stage_all(step_.inputs, inputs),
          .outputs = stage_all(step_.outputs, outputs),
          .reducer = call.reducer};
}

void Pipeline::copy(const Call& staged, size_t chunk, bool is_fetch) const {
  const auto copy_one = [&](Bytes on_device, Bytes on_host) {
    const device::Address there = reinterpret_cast<uintptr_t>(on_device.data()) + chunk * slice_,
                          here = reinterpret_cast<uintptr_t>(on_host.data());
    buffers_.stream.copy(is_fetch ? here : there, is_fetch ? there : here, on_host.size());
  };
  if (is_fetch ? step_.reads_buffer : step_.writes_buffer) copy_one(step_.buffer, staged.buffer);
  const std::vector<Bytes>& blocks = is_fetch ? step_.inputs : step_.outputs;
  for (size_t index = 0; index < blocks.size(); ++index)
    copy_one(blocks[index], (is_fetch ? staged.inputs : staged.outputs)[index]);
}

Task Pipeline::start(Context& context, const Topology& topology, Choice& choice) {
  const device::Stream& stream = buffers_.stream;
  Cancellation cancellation{monitor_, stream};
  // A kernel that has given up leaves wrong data. The monitor then fails the group, which ends this task.
  const auto is_sound = [&] { return !monitor_.has_fault(); };
  // The host waits for the caller's stream, so that a cancellation need not.
  co_await wait(context, event_);
  while (!is_sound()) co_await context.yield();

  Call next = stage(0);
  copy(next, 0, /*is_fetch=*/true);
  event_.record(stream);
  const Choice requested = choice;
  for (size_t chunk = 0; chunk < chunks_; ++chunk) {
    // The stream runs in order, so this also waits until the chunk before the last has left the same buffers.
    co_await wait(context, event_);
    const Call current = std::exchange(next, stage(chunk + 1));
    copy(next, chunk + 1, /*is_fetch=*/true);
    event_.record(stream);
    co_await step_.run(context, topology, current, choice = requested);
    copy(current, chunk, /*is_fetch=*/false);
  }
  if (step_.afterwards) step_.afterwards(stream);
  co_await wait(context, event_.record(stream));
  while (!is_sound()) co_await context.yield();
  cancellation.is_finished = true;
}

}  // namespace shoal::direct
