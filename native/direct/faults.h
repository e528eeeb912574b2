// The error for a collective, a send or a receive whose kernel has given up.
#pragma once

#include "direct/monitor.h"

namespace shoal::direct {

// Sends and receives have this signature, with the tag in place of the root.
constexpr auto kSendRecv = static_cast<Operation>(255);

Error describe_fault(const Group& group, const Monitor& monitor, const Status& status);

}  // namespace shoal::direct
