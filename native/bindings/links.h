// Links' addresses and options, as Python holds them.
#pragma once

#include "bindings/runtime.h"

namespace shoal {

inline size_t index_named(std::span<const char* const> names, std::string_view name) {
  const auto found = std::ranges::find_if(names, [&](const char* known) { return name == known; });
  if (found == names.end()) throw Error(Fault::usage, "unknown name \"" + std::string(name) + "\"");
  return found - names.begin();
}

inline nb::bytes to_python(const Address& address) { return nb::bytes(&address, sizeof address); }

inline Address address_from_python(const nb::bytes& bytes) {
  if (bytes.size() != sizeof(Address)) throw Error(Fault::usage, "an address has the wrong length");
  Address address;
  std::memcpy(&address, bytes.data(), sizeof address);
  return address;
}

inline SprayOptions spray_options(std::vector<std::string> ips, uint16_t first_port, uint16_t last_port,
                                  size_t paths, std::string_view control, bool offloads) {
  const auto kind = static_cast<spray::Control>(index_named(spray::kControlNames, control));
  return {std::move(ips), first_port, last_port, paths, kind, offloads};
}

}  // namespace shoal
