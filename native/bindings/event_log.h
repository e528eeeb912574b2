// The part of the recorder that runs on every call. It knows a kind of call again by a fingerprint of its
// arguments and its place in the user's code, and appends a record to a mapped file. A subclass in Python
// says what a new kind means, and makes room. Only the GIL guards it, so all is looked up again after a call
// into Python.
#pragma once

#include "bindings/runtime.h"

namespace shoal {

void bind_event_log(nb::module_& module);

}  // namespace shoal
