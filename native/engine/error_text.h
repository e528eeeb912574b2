// The text of a group's errors: what happened, to whom, and what to do.
#pragma once

#include "collectives/signature_check.h"
#include "engine/send_recv.h"
#include "engine/straggler_search.h"

namespace shoal::error_text {

// Returns text such as "all_reduce #212 on group "dp"". Collective 0 is the barrier that ends a group's
// set-up.
std::string activity(const Membership& members, const Call& call, uint64_t number);
std::string activity(const Membership& members, const SendRecv& op);

// A reason says why a member is gone, and can be sent to other ranks. departure() turns it into a full
// message, by putting the activity in place of its newline.
std::string reason(const Loss& loss);
std::string reason_for_leaving(std::string_view earlier_error);
std::string departure(const Membership& members, int rank, std::string_view reason,
                      const std::string& activity);

std::string mismatch(const Membership& members, const Call& call, uint64_t number, const Mismatch& mismatch);
std::string timeout(const Membership& members, Duration limit, const std::string& activity,
                    const std::string& who);
std::string missing(const Membership& members, const StragglerSearch& search, const std::set<int>& awaited);
std::string missing(const Membership& members, const SendRecv& op);

}  // namespace shoal::error_text
