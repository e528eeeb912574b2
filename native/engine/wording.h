// The text of a group's errors: what happened, to whom, and what to do.
#pragma once

#include "collectives/agreement.h"
#include "engine/mailbox.h"
#include "engine/roll_call.h"

namespace shoal::wording {

// "all_reduce #212 on group "dp"". Collective 0 is the barrier that ends a group's set-up.
std::string activity(const Roster& roster, const Call& call, uint64_t number);
std::string activity(const Roster& roster, const Mail& mail);

// Why a member is gone, in a form that can be sent on, and that departure() completes.
std::string reason(const Loss& loss);
std::string reason_for_leaving(std::string_view earlier_error);
std::string departure(const Roster& roster, int rank, std::string_view reason, const std::string& activity);

std::string dispute(const Roster& roster, const Call& call, uint64_t number, const Dispute& dispute);
std::string timeout(const Roster& roster, Duration limit, const std::string& activity,
                    const std::string& who);
std::string missing(const Roster& roster, const RollCall& roll_call, const std::set<int>& awaited);
std::string missing(const Roster& roster, const Mail& mail);

}  // namespace shoal::wording
