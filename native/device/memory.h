// Memory that a device can reach: its own, pinned host memory, or either kind from another process.
#pragma once

#include <memory>
#include <optional>

#include "device/device.h"

namespace shoal::device {

// What another process of this host needs to map some memory.
struct Export {
  enum class Kind : uint32_t { none, device, host } kind = Kind::none;
  int32_t ordinal = 0;
  uint64_t process = 0;  // a random id
  uint64_t id = 0;       // of the allocation, whose address and handle may be used again
  Address address = 0;   // in its own process
  uint64_t offset = 0;   // from the start of the allocation, which a handle always covers whole
  IpcHandle handle{};
  int32_t pid = 0, descriptor = 0;  // for host memory, in place of a handle
  uint64_t size = 0;
};

// Copies of a Memory share the ownership.
struct Memory {
  // These three return memory that is filled with zeros. Peers see each other's writes to an arena while
  // their kernels run.
  static Memory arena(const Device& device, size_t size);
  static Memory host_arena(const Device& device, size_t size);
  static Memory pinned(const Device& device, size_t size);
  // Throws if the device cannot reach that memory. The memory's owner must keep it while it is open.
  static Memory open(const Device& device, const Export& exported);

  Address address = 0;        // as the device sees it
  std::byte* host = nullptr;  // null unless it is host memory
  Export exported;            // only of an arena
  std::shared_ptr<void> owner;
};

// The result's kind is `none` if the driver cannot share the memory, as with torch's expandable segments.
Export export_memory(const Device& device, Address address, size_t size);

}  // namespace shoal::device
