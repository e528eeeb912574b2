#pragma once

#include "bindings/handles.h"

namespace shoal {

// Adds a method for each row of kOperations, and send and recv.
void bind_calls(nb::class_<GroupHandle>& type);

}  // namespace shoal
