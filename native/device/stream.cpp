#include "device/stream.h"

#include <map>
#include <mutex>

namespace shoal::device {
namespace {

// Triton adds parameters for its scratch memory, which Shoal's kernels do not use. The driver reads only as
// many parameters as a kernel has.
constexpr size_t kMaxHiddenParameters = 4;

Handle create_stream(const Device& device) {
  Handle handle;
  device.call_or_throw("create a stream", &Driver::create_stream, &handle, kNonBlocking);
  return handle;
}

struct SpareStreams {
  Handle take(const Device& device) {
    std::lock_guard lock(mutex);
    const auto spare = handles.extract(&device);
    return spare ? spare.mapped() : create_stream(device);
  }

  std::mutex mutex;
  std::multimap<const Device*, Handle> handles;
};

}  // namespace

void Stream::copy(Address to, Address from, size_t size) const {
  if (size == 0) return;
  device.driver.copy
      ? device.call_or_throw("copy", &Driver::copy, to, from, size, handle)
      : device.call_or_throw("copy", &Driver::copy_of_kind, to, from, size, kHipAnyKind, handle);
}

void Stream::fill_with_zeros(Address to, size_t size) const {
  device.call_or_throw("clear memory", &Driver::fill, to, 0, size, handle);
}

void Stream::wait(const Event& event) const {
  device.call_or_throw("order two streams", &Driver::wait_for_event, handle, event.handle_, 0);
}

void Stream::synchronize() const { device.call_or_throw("finish work", &Driver::synchronize_stream, handle); }

bool Stream::is_capturing() const {
  int status = 0;
  device.call_or_throw("inspect a stream", &Driver::is_capturing, handle, &status);
  return status != 0;
}

OwnStream::OwnStream(const Device& device) : Stream{device, create_stream(device)} {}

OwnStream::~OwnStream() {
  device.release(&Driver::synchronize_stream, handle);
  device.release(&Driver::destroy_stream, handle);
}

LastingStream::LastingStream(const Device& device)
    : Stream{device, one_per_process<SpareStreams>().take(device)} {}

LastingStream::~LastingStream() {
  device.release(&Driver::synchronize_stream, handle);
  SpareStreams& spares = one_per_process<SpareStreams>();
  std::lock_guard lock(spares.mutex);
  spares.handles.emplace(&device, handle);
}

Event::Event(const Device& device) : device_(device) {
  device.call_or_throw("create an event", &Driver::create_event, &handle_, kNoTiming);
}

Event& Event::record(const Stream& stream) {
  device_.call_or_throw("record an event", &Driver::record_event, handle_, stream.handle);
  return *this;
}

bool Event::is_done() const {
  const int result = device_.call(&Driver::query_event, handle_);
  if (result != 0 && result != kNotReady)
    device_.driver.check(result, concat("finish work on GPU ", device_.ordinal));
  return result == 0;
}

Kernel::Kernel(const Device& device, const std::string& binary, const std::string& name, unsigned threads,
               unsigned shared_bytes)
    : threads_(threads), shared_bytes_(shared_bytes) {
  Handle module;
  device.call_or_throw("load a kernel", &Driver::load_module, &module, binary.c_str());
  device.call_or_throw("load a kernel", &Driver::find_function, &function_, module, name.c_str());
}

void Kernel::launch(const Stream& stream, unsigned programs, std::vector<uint64_t> parameters) const {
  parameters.resize(parameters.size() + kMaxHiddenParameters);
  std::vector<void*> pointers;
  pointers.reserve(parameters.size());
  for (uint64_t& parameter : parameters) pointers.push_back(&parameter);
  stream.device.call_or_throw("launch a kernel", &Driver::launch, function_, programs, 1, 1, threads_, 1, 1,
                              shared_bytes_, stream.handle, pointers.data(), nullptr);
}

}  // namespace shoal::device
