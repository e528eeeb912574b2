#include "engine/wording.h"

#include <cstdio>

#include "collectives/operations.h"

namespace shoal::wording {
namespace {

std::string describe(const Roster& roster, const Signature& signature) {
  if (index_of(signature.operation) >= std::size(kOperations)) return "an operation of a newer Shoal";
  const OperationInfo& operation = info(signature.operation);
  std::string text = operation.name;
  if (operation.buffers == Buffers::none || operation.buffers == Buffers::rows) return text;
  text += "(";
  if (operation.buffers != Buffers::exchange) text += std::to_string(signature.count) + " x ";
  text += info(signature.dtype).name;
  if (operation.reduces) text += std::string(", ") + name_of(signature.reduction);
  if (signature.root >= 0 && signature.root < roster.size()) text += ", root " + roster.name(signature.root);
  return text + ")";
}

}  // namespace

std::string activity(const Roster& roster, const Call& call, uint64_t number) {
  if (number == 0) return "set-up" + roster.on_group();
  return info(call.signature.operation).name + (" #" + std::to_string(number)) + roster.on_group();
}

std::string activity(const Roster& roster, const Mail& mail) {
  const std::string other = mail.rank == kAnySource ? "any rank" : roster.name(mail.rank);
  return roster.name(roster.rank()) + (mail.sending ? "'s send to " : "'s recv from ") + other + " (tag " +
         std::to_string(mail.tag) + ")" + roster.on_group();
}

std::string reason(const Loss& loss) {
  if (!loss.exited) return "was cut off\n: " + loss.detail;
  if (loss.detail.empty()) return "exited\n; its own log has the cause";
  return "exited\n (" + loss.detail + "); its own log has the cause, or else a firewall is in the way";
}

std::string reason_for_leaving(std::string_view earlier_error) {
  if (earlier_error.empty()) return "exited or closed the group\n; its own log has the cause";
  return "exited or closed the group\n, after this error of its own: " + std::string(earlier_error);
}

std::string departure(const Roster& roster, int rank, std::string_view reason, const std::string& activity) {
  std::string text = roster.full_name(rank) + " " + std::string(reason);
  const size_t gap = text.find('\n');
  return gap == std::string::npos ? text : text.replace(gap, 1, " during " + activity);
}

std::string dispute(const Roster& roster, const Call& call, uint64_t number, const Dispute& dispute) {
  const std::string us = roster.full_name(roster.rank()), them = roster.full_name(dispute.rank);
  if (dispute.bytes_sent) {
    const size_t element = info(call.signature.dtype).size;
    return "ranks disagree on the splits of " + activity(roster, call, number) + ": " + them + " sends " +
           std::to_string(*dispute.bytes_sent / element) + " elements to " + us + ", which expects " +
           std::to_string(call.outputs[dispute.rank].size() / element);
  }
  const std::string ours = describe(roster, call.signature), theirs = describe(roster, dispute.theirs);
  return "ranks disagree on collective #" + std::to_string(number) + roster.on_group() + ": " + us +
         " called " + ours + ", but " + them + " called " + theirs +
         (ours == theirs ? " with blocks of other sizes" : "") +
         "; every rank must make the same calls in the same order";
}

std::string timeout(const Roster& roster, Duration limit, const std::string& activity,
                    const std::string& who) {
  char seconds[32];
  std::snprintf(seconds, sizeof seconds, "%g", std::chrono::duration<double>(limit).count());
  return roster.name(roster.rank()) + " hit its " + seconds + " s timeout in " + activity + ": " + who;
}

std::string missing(const Roster& roster, const RollCall& roll_call, const std::set<int>& awaited) {
  std::string text;
  if (!roll_call.absent.empty()) text = roster.names(roll_call.absent) + " did not call it";
  if (!roll_call.silent.empty()) {
    text += (text.empty() ? "" : ", and ") + roster.names(roll_call.silent) +
            " did not answer (stopped, or cut off from the network)";
  }
  if (text.empty())
    return "all ranks that were asked had called it, but " + roster.names(awaited) + " sent nothing";
  return roll_call.asked_everyone() ? text : text + "; more may be missing";
}

std::string missing(const Roster& roster, const Mail& mail) {
  if (mail.rank == kAnySource) return "no rank sent with that tag";
  if (mail.message.status != Status::idle) return roster.full_name(mail.rank) + " stopped midway";
  return roster.full_name(mail.rank) + " posted no matching " + (mail.sending ? "recv" : "send");
}

}  // namespace shoal::wording
