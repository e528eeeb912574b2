#include "device/device.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

namespace shoal::device {
namespace {

struct Loaded {
  std::recursive_mutex mutex;
  std::map<std::string, Driver, std::less<>> drivers;
  std::map<std::pair<const Driver*, int>, const Device*> devices;
};

// torch's wheels for ROCm bring their own copy of HIP, so a library that is already loaded comes first.
void* open_library(bool is_cuda) {
  const std::vector<const char*> names =
      is_cuda ? std::vector{"libcuda.so.1"}
              : std::vector{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"};
  for (const int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_NODELETE | only_loaded)) return library;
    }
  }
  throw Error(Fault::system, "the GPU's driver cannot be loaded (", dlerror(), ")");
}

Driver find_functions(bool is_cuda) {
  void* const library = open_library(is_cuda);
  const auto find = [&]<class Function>(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(dlsym(library, symbol));
    if (!function) throw Error(Fault::system, "the GPU's driver has no ", symbol, "; install a newer one");
  };
  Driver driver;
#define SHOAL_BOTH(name, cuda, version, hip, parameters) find(driver.name, is_cuda ? #cuda #version : #hip);
#define SHOAL_CUDA(name, cuda, version, parameters) \
  if (is_cuda) find(driver.name, #cuda #version);
#define SHOAL_HIP(name, hip, parameters) \
  if (!is_cuda) find(driver.name, #hip);
  SHOAL_DRIVER_FUNCTIONS(SHOAL_BOTH, SHOAL_CUDA, SHOAL_HIP)
  driver.check(driver.init(0), "start the GPU's driver");
  return driver;
}

}  // namespace

const Driver& Driver::load(std::string_view vendor) {
  Loaded& loaded = one_per_process<Loaded>();
  std::lock_guard lock(loaded.mutex);
  if (const auto found = loaded.drivers.find(vendor); found != loaded.drivers.end()) return found->second;
  return loaded.drivers.emplace(vendor, find_functions(vendor == "cuda")).first->second;
}

void Driver::check(int result, std::string_view attempt) const {
  if (result == 0) return;
  const char* text = nullptr;
  error_text(result, &text);
  throw Error(Fault::system, "could not ", attempt, ": ", text ? text : concat("error ", result));
}

const Device& Device::get(std::string_view vendor, int ordinal) {
  Loaded& loaded = one_per_process<Loaded>();
  std::lock_guard lock(loaded.mutex);
  const Driver& driver = Driver::load(vendor);
  const Device*& device = loaded.devices[{&driver, ordinal}];
  if (!device) device = new Device(driver, ordinal);
  return *device;
}

const Device& Device::owning(std::string_view vendor, Address address, size_t size) {
  const auto ordinal_at = [&](Address byte) {
    int ordinal = -1;
    return Driver::load(vendor).pointer_attribute(&ordinal, kOrdinal, byte) == 0 ? ordinal : -1;
  };
  const int ordinal = ordinal_at(address);
  if (ordinal < 0 || (size > 0 && ordinal_at(address + size - 1) != ordinal))
    throw Error(Fault::usage, "these ", size, " bytes are not memory of a GPU in this process");
  return get(vendor, ordinal);
}

Device::Device(const Driver& driver, int ordinal) : driver(driver), ordinal(ordinal) {
  const std::string attempt = concat("use GPU ", ordinal);
  if (driver.set_device) {
    driver.check(call(&Driver::set_device, ordinal), attempt);
    return;
  }
  int device;
  driver.check(driver.get_device(&device, ordinal), attempt);
  driver.check(driver.retain_context(&context_, device), attempt);
}

Device::Scope::Scope(const Device& device) : driver_(device.driver) {
  if (driver_.push_context) {
    driver_.push_context(device.context_);
  } else {
    driver_.current_device(&earlier_device_);
    driver_.set_device(device.ordinal);
  }
  driver_.capture_mode(&capture_mode_);
}

Device::Scope::~Scope() {
  driver_.capture_mode(&capture_mode_);
  Handle context;
  driver_.pop_context ? driver_.pop_context(&context) : driver_.set_device(earlier_device_);
}

}  // namespace shoal::device
