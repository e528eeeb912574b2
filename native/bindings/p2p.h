#pragma once

#include <nanobind/nanobind.h>

namespace shoal {

void bind_p2p(nanobind::module_& module);

}  // namespace shoal
