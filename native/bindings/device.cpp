// Binds the device layer: devices, memory, streams, events and kernels.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "bindings/module.h"
#include "device/memory.h"
#include "device/stream.h"

namespace shoal {

void bind_device(nb::module_& module) {
  using namespace device;
  using Unlocked = nb::call_guard<ReleasedGil>;
  nb::class_<Device>(module, "Device")
      .def_static("get", Device::get, nb::rv_policy::reference, Unlocked())
      .def_static("owning", Device::owning, nb::rv_policy::reference, Unlocked())
      .def_ro("ordinal", &Device::ordinal)
      .def("create_lasting_stream",
           [](const Device& self) { return reinterpret_cast<uintptr_t>((new LastingStream(self))->handle); });
  nb::class_<Memory>(module, "DeviceMemory")
      .def_static("arena", Memory::arena, Unlocked())
      .def_static("host_arena", Memory::host_arena, Unlocked())
      .def_static("open",
                  [](const Device& device, nb::bytes bytes) {
                    Export exported;
                    std::memcpy(&exported, bytes.data(), std::min(bytes.size(), sizeof exported));
                    return without_gil([&] { return Memory::open(device, exported); });
                  })
      .def_prop_ro("exported", [](const Memory& self) { return nb::bytes(&self.exported, sizeof(Export)); })
      .def("close", [](Memory& self) { self = {}; }, Unlocked());
  nb::class_<device::Event>(module, "DeviceEvent").def("is_done", &device::Event::is_done, Unlocked());
  nb::class_<device::Kernel>(module, "Kernel")
      .def("__init__", [](device::Kernel* self, const Device& device, nb::bytes binary,
                          const std::string& name, unsigned threads, unsigned shared_bytes) {
        const std::string image(binary.c_str(), binary.size());
        without_gil([&] { new (self) device::Kernel(device, image, name, threads, shared_bytes); });
      });
}

}  // namespace shoal
