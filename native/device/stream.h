// Streams, events and kernels.
#pragma once

#include <vector>

#include "device/device.h"

namespace shoal::device {

class Event;

// A stream that belongs to somebody else, such as torch's current stream.
struct Stream {
  void copy(Address to, Address from, size_t size) const;
  void fill_with_zeros(Address to, size_t size) const;
  void wait(const Event& event) const;
  void synchronize() const;
  bool is_capturing() const;

  const Device& device;
  const Handle handle;
};

// A stream that never waits for the default stream. Its destructor waits for its work.
struct OwnStream : Stream {
  explicit OwnStream(const Device& device);
  OwnStream(const OwnStream&) = delete;
  ~OwnStream();
};

// Like an OwnStream, but it is kept for the next one instead of being destroyed. So torch's allocator may
// record events on it at any later time.
struct LastingStream : Stream {
  explicit LastingStream(const Device& device);
  LastingStream(const LastingStream&) = delete;
  ~LastingStream();
};

class Event {
 public:
  explicit Event(const Device& device);
  Event(const Event&) = delete;
  ~Event() { device_.release(&Driver::destroy_event, handle_); }

  Event& record(const Stream& stream);
  // Whether the work before the last record() has run. This throws if that work has failed.
  bool is_done() const;

 private:
  friend Stream;
  const Device& device_;
  Handle handle_ = nullptr;
};

// A kernel that Triton has compiled. Its code stays loaded, since a captured graph may launch it at any time.
class Kernel {
 public:
  Kernel(const Device& device, const std::string& binary, const std::string& name, unsigned threads,
         unsigned shared_bytes);
  // Every parameter is a 64-bit integer.
  void launch(const Stream& stream, unsigned programs, std::vector<uint64_t> parameters) const;

 private:
  Handle function_ = nullptr;
  unsigned threads_, shared_bytes_;
};

}  // namespace shoal::device
