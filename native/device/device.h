// A GPU, reached through the CUDA driver or HIP. Either library is loaded at run time.
#pragma once

#include <string_view>

#include "base/descriptor.h"
#include "base/error.h"
#include "device/functions.h"

namespace shoal::device {

// The functions of one vendor's library. Those that only the other vendor has are null.
struct Driver {
  // `vendor` is "cuda" or "hip". This throws if the library is missing, or finds no GPU.
  static const Driver& load(std::string_view vendor);
  // Throws "could not <attempt>" unless `result` is 0.
  void check(int result, std::string_view attempt) const;

#define SHOAL_BOTH(name, cuda, version, hip, parameters) int(*name) parameters = nullptr;
#define SHOAL_CUDA(name, cuda, version, parameters) int(*name) parameters = nullptr;
#define SHOAL_HIP(name, hip, parameters) int(*name) parameters = nullptr;
  SHOAL_DRIVER_FUNCTIONS(SHOAL_BOTH, SHOAL_CUDA, SHOAL_HIP)
#undef SHOAL_BOTH
#undef SHOAL_CUDA
#undef SHOAL_HIP
};

// Devices are never destroyed. Any thread may use one, and its own current device does not change.
class Device {
 public:
  static const Device& get(std::string_view vendor, int ordinal);
  // Throws unless all `size` bytes at `address` are a device's memory.
  static const Device& owning(std::string_view vendor, Address address, size_t size);

  // Calls one of the driver's functions on this device, and returns its result.
  int call(auto Driver::* function, auto... arguments) const {
    const Scope scope(*this);
    return (driver.*function)(arguments...);
  }
  void call_or_throw(std::string_view attempt, auto Driver::* function, auto... arguments) const {
    fork_guard_.check("GPU");
    if (const int result = call(function, arguments...))
      driver.check(result, concat(attempt, " on GPU ", ordinal));
  }
  // For destructors. A forked child cannot use its parent's driver.
  void release(auto Driver::* function, auto handle) const {
    if (!fork_guard_.is_inherited()) call(function, handle);
  }

  const Driver& driver;
  const int ordinal;

 private:
  // Makes the device current. It also allows calls that a graph capture on another stream would forbid.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();

   private:
    const Driver& driver_;
    int capture_mode_ = kRelaxedCapture, earlier_device_ = 0;
  };

  Device(const Driver& driver, int ordinal);

  Handle context_ = nullptr;
  const ForkGuard fork_guard_;
};

}  // namespace shoal::device
