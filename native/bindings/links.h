// Links and their addresses, as Python holds them. links.cpp also binds the table of links.
#pragma once

#include "bindings/runtime.h"

namespace shoal {

Address address_from_python(const nb::bytes& bytes);

// The links of one transfer worker, which Python holds until an agent takes them.
struct WorkerLinks {
  WorkerLinks() = default;
  WorkerLinks(const WorkerLinks&) = delete;
  Links links;
};

}  // namespace shoal
