#include "p2p/device_copy.h"

#include "p2p/job.h"

namespace shoal::p2p {
namespace {

// The copy engines take long blocks, and short lists. One kernel takes the rest, a part for each program.
constexpr size_t kMinBlocksForKernel = 4, kMinLongBlock = 4 * MiB, kPart = 128 * KiB;
static_assert((Job::kMaxMappedPieces + Job::kMaxMappedSize / kPart) * sizeof(DeviceCopy::Block) <=
              Job::kMaxChunkSize);

}  // namespace

void DeviceQueues::synchronize() const {
  for (const auto& [device, queue] : by_device)
    device->release(&device::Driver::synchronize_stream, queue.stream.handle);
}

DeviceCopy::~DeviceCopy() {
  if (running_) queues_.synchronize(), --queues_.running;
  for (const device::Memory* buffer : {&staging_, &table_}) {
    if (buffer->host) queue().free_buffers.push_back(*buffer);
  }
}

DeviceQueues::Queue& DeviceCopy::queue() {
  return queues_.by_device.try_emplace(&gpu_.device, gpu_.device).first->second;
}

void DeviceCopy::guarded(auto work) {
  try {
    work();
  } catch (const Error& error) {
    failure_ = error.what();
    queues_.synchronize();  // Some of the copies may have been queued.
  }
}

void DeviceCopy::take_buffer(device::Memory& buffer) {
  if (buffer.host) return;
  std::vector<device::Memory>& free = queue().free_buffers;
  if (free.empty()) free.push_back(device::Memory::pinned(gpu_.device, Job::kMaxChunkSize));
  buffer = std::move(free.back());
  free.pop_back();
}

const device::Memory& DeviceCopy::staging_buffer() {
  guarded([&] { take_buffer(staging_); });
  return staging_;
}

void DeviceCopy::launch(std::span<const Block> blocks) {
  const device::Stream& stream = queue().stream;
  const bool uses_kernel = gpu_.copy_blocks && blocks.size() >= kMinBlocksForKernel;
  if (uses_kernel) take_buffer(table_);
  Block* const table = reinterpret_cast<Block*>(table_.host);
  size_t parts = 0;
  for (const auto [to, from, size] : blocks) {
    if (!uses_kernel || size >= kMinLongBlock) {
      stream.copy(to, from, size);
      continue;
    }
    for (size_t offset = 0; offset < size; offset += kPart)
      table[parts++] = {to + offset, from + offset, std::min(kPart, size - offset)};
  }
  if (parts > 0) gpu_.copy_blocks->launch(stream, parts, {table_.address});
}

void DeviceCopy::start(std::span<const Block> blocks) {
  if (!failure_.empty()) return;
  guarded([&] {
    launch(blocks);
    running_.emplace(gpu_.device);
    ++queues_.running;
    running_->record(queue().stream);
  });
}

bool DeviceCopy::is_busy() {
  if (!running_) return false;
  bool is_done = true;
  guarded([&] { is_done = running_->is_done(); });
  if (is_done) running_.reset(), --queues_.running;
  return !is_done;
}

}  // namespace shoal::p2p
