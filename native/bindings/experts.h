// Adds the functions and methods that shoal.ep needs to the Python module.
#pragma once

#include "bindings/handles.h"

namespace shoal {

void bind_experts(nb::module_& module, nb::class_<GroupHandle>& type);

}  // namespace shoal
