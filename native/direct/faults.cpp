#include "direct/faults.h"

#include <bit>

#include "engine/error_text.h"

namespace shoal::direct {
namespace {

std::string describe(const Membership& members, const Signature& signature) {
  if (signature.operation == kSendRecv) {
    return concat("a send or recv(", signature.count, " x ", info(signature.dtype).name, ", tag ",
                  signature.root, ")");
  }
  return error_text::describe(members, signature);
}

}  // namespace

Error describe_fault(const Group& group, const Monitor& monitor, const Status& status) {
  const Membership& members = group.members();
  const std::vector<int>& ranks = group.topology().local.ranks;
  const int member = std::countr_zero(status.culprits);
  const Signature &ours = status.ours, &theirs = status.theirs;
  const std::string us = members.full_name(members.rank()), them = members.full_name(ranks[member]);
  const std::string activity = describe(members, ours) + " on the GPU" + members.on_group();
  if (status.fault == Status::timeout) {
    std::set<int> late;
    for (size_t index = 0; index < ranks.size(); ++index) {
      if (status.culprits >> index & 1) late.insert(ranks[index]);
    }
    return error_text::timeout(members, status.limit * 1ms, activity,
                               members.names(late) + " did not call it on the GPU");
  }
  if (status.fault == Status::gone) return monitor.departure(member, activity);
  if (ours.operation == operation_named("all_to_all") && theirs.operation == ours.operation &&
      theirs.dtype == ours.dtype) {
    // In an all_to_all, `count` has the bytes that a rank sends to the other, and `shape` those that it
    // expects.
    const size_t size = info(ours.dtype).size;
    return Error(Fault::mismatch, "ranks disagree on the splits of ", activity, ": ", us, " sends ",
                 ours.count / size, " elements and expects ", ours.shape / size, ", but ", them, " sends ",
                 theirs.count / size, " and expects ", theirs.shape / size);
  }
  const std::string own = describe(members, ours), other = describe(members, theirs);
  return Error(Fault::mismatch, "ranks disagree on a call on the GPU", members.on_group(), ": ", us,
               " called ", own, ", but ", them, " called ", other,
               own == other ? " with blocks of other sizes" : "",
               "; every rank must make the same calls in the same order");
}

}  // namespace shoal::direct
