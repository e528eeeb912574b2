// A group of ranks: its queue of collectives, its mailbox, and what it knows of trouble.
//
// Collectives are numbered and run one at a time, each as two contexts: the data, and the check that all
// ranks made the same call.
//
// Trouble spreads from contact to contact, and names the first collective that it affects, so that a rank
// still finishing an earlier one is not disturbed. A member's exit is only a `doom`: harmless until a
// collective needs that member. A `failure` ends the group's sends and receives as well.
#pragma once

#include <array>

#include "collectives/agreement.h"
#include "collectives/operations.h"
#include "engine/mailbox.h"
#include "engine/roll_call.h"

namespace shoal {

struct Collective : Request {
  explicit Collective(Call call) : call(std::move(call)) {}

  Call call;
  uint64_t number = 0;
  std::optional<Duration> timeout;  // in place of the group's
};

// Used under the engine's lock.
class Group : public Listed<Group> {
 public:
  Group(Ledger& ledger, uint64_t id, std::string name, int rank, std::vector<Member> members,
        Duration timeout);

  const Roster& roster() const { return roster_; }
  bool idle() const { return queue_.empty() && mailbox_.idle(); }
  std::shared_ptr<Request> last_collective() const { return queue_.empty() ? nullptr : queue_.back(); }
  uint64_t collectives_submitted() const { return submitted_; }
  uint64_t bytes_sent() const { return data_.bytes_sent + mailbox_.bytes_sent; }
  const Error* failure() const { return failure_ ? &failure_->error : nullptr; }

  void submit(std::shared_ptr<Collective> collective);
  void submit(std::shared_ptr<Mail> mail);
  bool advance();
  void check_timeouts(Time now);
  // The error for a caller that stops waiting for `request` after `limit`.
  Error impatience(const Request& request, Duration limit) const;

  void on_note(const NoteHeader& header, std::string_view body, std::shared_ptr<Peer> peer);
  void on_lost(const Peer& peer);

  // Fails all that is pending or to come, on every member.
  void fail(const Error& error) { fail_from(finished_, error); }
  void fail_for_mail(const Error& error);
  // `earlier_error` is why this process may be leaving.
  void close(std::string_view earlier_error);

  Duration timeout;
  // By Operation: what the user asked for, alike on all ranks, and what its latest call took.
  std::array<Choice, std::size(kOperations)> wished, taken;

 private:
  struct Failure {
    uint64_t from;
    Error error;
  };
  struct Doom {
    uint64_t from;
    int rank;
    std::string reason;
  };

  bool advance_collectives();
  void begin(Collective& collective);
  void end(std::optional<Error> error);
  std::optional<Error> find_error(const Collective& collective);
  void report_mail_trouble();
  void fail_from(uint64_t from, const Error& error);
  void doom(Doom news);
  void tell_of_trouble(std::optional<int> rank);
  std::string reason_gone(int rank) const;
  std::set<int> awaited_ranks() const;
  std::optional<Duration> expired_timeout(Time now);

  Ledger& ledger_;
  Roster roster_;
  const Layout layout_;
  Mailbox mailbox_;

  std::deque<std::shared_ptr<Collective>> queue_;
  uint64_t submitted_ = 0, begun_ = 0, finished_ = 0;
  Context check_{roster_, kCheckChannel}, data_{roster_, kDataChannel};
  std::optional<Dispute> dispute_;
  std::optional<RollCall> roll_call_;

  std::optional<Failure> failure_;
  std::optional<Doom> doom_;
  std::unordered_map<int, std::string> gone_;
  bool closed_ = false;
};

}  // namespace shoal
