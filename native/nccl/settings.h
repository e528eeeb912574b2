// The plugin's settings, from the environment and the host's interfaces. The plugin runs without Python.
#pragma once

#include "base/clock.h"
#include "link/link_types.h"

namespace shoal::nccl {

struct Settings {
  // Throws if a variable is not valid, or no interface fits.
  static Settings read();

  const LinkType* link = &link_type("spray");
  LinkOptions options;
  std::string names;  // of the interfaces
  int megabits = 0;   // the sum of their speeds
  Duration connect_timeout = 60s;
  bool marks_polled_receives = true;  // whether NCCL passes kOptionalCompletion to irecv
};

bool has_rdma_devices();

}  // namespace shoal::nccl
