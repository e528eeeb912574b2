#pragma once

#include <cstring>
#include <utility>

#include "base/clock.h"
#include "engine/roster.h"

namespace shoal {

// Finds out who is missing from a collective that timed out. A rank knows only whom it waits for itself, and
// those may be waiting too; so it asks them, and then whomever they name. In a small group it asks everyone.
class RollCall {
 public:
  RollCall(Roster& roster, uint64_t collective, const std::set<int>& awaited, Time now)
      : roster_(roster), collective_(collective), deadline_(now + kPatience), latest_(now + 10 * kPatience) {
    for (int rank : awaited) ask(rank);
    for (int rank = 0; roster.size() <= kSmallGroup && rank < roster.size(); ++rank) ask(rank);
  }

  static void answer(Roster& roster, const NoteHeader& question, bool arrived, const std::set<int>& awaited) {
    const std::vector<int> ranks(awaited.begin(), awaited.end());
    roster.notify(question.from, {.kind = NoteKind::answer, .detail = arrived, .number = question.number},
                  {reinterpret_cast<const char*>(ranks.data()), ranks.size() * sizeof(int)});
  }

  void on_answer(const NoteHeader& header, std::string_view body) {
    if (header.number != collective_ || !silent.erase(header.from)) return;
    if (!header.detail) absent.insert(header.from);
    for (int rank; body.size() >= sizeof rank; body.remove_prefix(sizeof rank)) {
      std::memcpy(&rank, body.data(), sizeof rank);
      if (rank >= 0 && rank < roster_.size()) ask(rank);
    }
  }

  // Those who were asked late in a chain get their full time too, lest they be taken for stopped.
  bool over(Time now) {
    if (std::exchange(counted_, asked_.size()) != asked_.size())
      deadline_ = std::min(now + kPatience, latest_);
    return silent.empty() || now >= deadline_;
  }
  bool asked_everyone() const { return asked_.size() + 1 == static_cast<size_t>(roster_.size()); }

  std::set<int> absent;  // alive, but not in the collective
  std::set<int> silent;

 private:
  static constexpr Duration kPatience = std::chrono::milliseconds(700);
  static constexpr int kSmallGroup = 64;
  // Every rank may be asking at once, and each question takes a connection.
  static constexpr size_t kMaxAsked = 256;

  void ask(int rank) {
    if (rank == roster_.rank() || asked_.size() >= kMaxAsked || !asked_.insert(rank).second) return;
    silent.insert(rank);
    roster_.notify(rank, {.kind = NoteKind::ask, .number = collective_});
  }

  Roster& roster_;
  const uint64_t collective_;
  Time deadline_;
  const Time latest_;
  size_t counted_ = 0;
  std::set<int> asked_;
};

}  // namespace shoal
