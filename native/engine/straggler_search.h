// Finds out which ranks are missing from a collective that has timed out. A rank knows only which ranks it
// waits for itself, and those may be waiting too. So it asks them, and then the ranks that they name. In a
// small group it asks everyone.
#pragma once

#include <cstring>
#include <utility>

#include "base/clock.h"
#include "engine/membership.h"

namespace shoal {

class StragglerSearch {
 public:
  StragglerSearch(Membership& members, uint64_t collective, const std::set<int>& awaited, Time now)
      : members_(members),
        collective_(collective),
        deadline_(now + kReplyTimeout),
        final_deadline_(now + 10 * kReplyTimeout) {
    for (int rank : awaited) ask(rank);
    for (int rank = 0; members.size() <= kSmallGroup && rank < members.size(); ++rank) ask(rank);
  }

  static void answer(Membership& members, const ControlHeader& question, bool arrived,
                     const std::set<int>& awaited) {
    const std::vector<int> ranks(awaited.begin(), awaited.end());
    members.send_control(question.from,
                         {.kind = ControlKind::answer, .detail = arrived, .number = question.number},
                         as_chars(std::as_bytes(std::span(ranks))));
  }

  void on_answer(const ControlHeader& header, std::string_view body) {
    if (header.number != collective_ || !silent.erase(header.from)) return;
    if (!header.detail) absent.insert(header.from);
    for (int rank; body.size() >= sizeof rank; body.remove_prefix(sizeof rank)) {
      std::memcpy(&rank, body.data(), sizeof rank);
      if (rank >= 0 && rank < members_.size()) ask(rank);
    }
  }

  // Ranks that were asked late in a chain get the full time to reply too, or they would look stopped.
  bool is_finished(Time now) {
    if (std::exchange(asked_at_last_check_, asked_.size()) != asked_.size())
      deadline_ = std::min(now + kReplyTimeout, final_deadline_);
    return silent.empty() || now >= deadline_;
  }
  bool asked_everyone() const { return asked_.size() + 1 == static_cast<size_t>(members_.size()); }

  std::set<int> absent;  // ranks that replied, but have not called the collective
  std::set<int> silent;  // ranks that were asked, and have not replied

 private:
  static constexpr Duration kReplyTimeout = 700ms;
  static constexpr int kSmallGroup = 64;
  // Every rank may be asking at once, and each question takes a connection.
  static constexpr size_t kMaxAsked = 256;

  void ask(int rank) {
    if (rank == members_.rank() || asked_.size() >= kMaxAsked || !asked_.insert(rank).second) return;
    silent.insert(rank);
    members_.send_control(rank, {.kind = ControlKind::ask, .number = collective_});
  }

  Membership& members_;
  const uint64_t collective_;
  Time deadline_;
  const Time final_deadline_;
  size_t asked_at_last_check_ = 0;
  std::set<int> asked_;
};

}  // namespace shoal
