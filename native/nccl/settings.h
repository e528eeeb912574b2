// What the plugin reads from the environment and the host. There is no Python to do it.
#pragma once

#include "link/spray/spray_link.h"

namespace shoal::nccl {

struct Settings {
  // Throws if a variable is not valid, or no interface fits.
  static Settings read();

  SprayOptions options;
  bool uses_fabric = false;
  std::string names;  // of the interfaces
  int megabits = 0;   // of them all
};

bool has_rdma_devices();

}  // namespace shoal::nccl
