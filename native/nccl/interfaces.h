// Chooses the plugin's network interfaces, by the rules that NCCL has for its own sockets.
#pragma once

#include <string>
#include <vector>

namespace shoal::nccl {

struct Interface {
  std::string name, ip;
};

// Returns at least one interface. Throws if a variable is not valid, or no interface fits.
std::vector<Interface> choose_interfaces();

}  // namespace shoal::nccl
