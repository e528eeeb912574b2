// A group's sends and receives.
//
// A send is first only an `offer`, with its tag and size. The receiver matches offers with receives, in the
// order they came, and `accepts`. A short message rides in its offer. A long one follows the acceptance on
// the send/recv channel, where its receive is posted by then; so an unmatched message blocks nothing, and
// what rides unmatched is bounded.
#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "engine/request.h"
#include "engine/roster.h"
#include "reduce/dtype.h"

namespace shoal {

constexpr int kAnySource = -1;

struct Mail : Request {
  Mail(bool sending, Bytes buffer, Dtype dtype, int rank, int64_t tag)
      : sending(sending), buffer(buffer), dtype(dtype), rank(rank), tag(tag) {}

  const bool sending;
  const Bytes buffer;
  const Dtype dtype;
  int rank;  // the other side, once it is known
  const int64_t tag;

  // The group's timeout runs only once somebody waits, so that a receive can be posted long ahead.
  std::atomic<int> waiters = 0;
  bool rides_in_offer = false;
  Message message;
  uint64_t ticket = 0;
  uint64_t position = 0;  // among the long messages from its source
};

class Mailbox {
 public:
  // Why `mail` cannot be done: its other side is gone, or (with `mismatch`) sent something that does not fit.
  struct Trouble {
    std::shared_ptr<Mail> mail;
    std::string mismatch;
  };

  Mailbox(Roster& roster, Ledger& ledger) : roster_(roster), ledger_(ledger) {}

  void post(std::shared_ptr<Mail> mail);
  void on_offer(const NoteHeader& header, std::string_view data);
  void on_accept(const NoteHeader& header);
  // `rank` will do no more. Of the long messages accepted from it, only the first `delivered` will come.
  void on_gone(int rank, uint64_t delivered = UINT64_MAX);
  bool advance();
  void fail_all(const Error& error);
  // Ends `mail` alone. False if it has been matched, and so concerns another rank too.
  bool fail_unmatched(Mail& mail, const Error& error);

  bool idle() const { return offered_.empty() && receives_.empty() && under_way_.empty(); }
  bool has_under_way() const { return !under_way_.empty(); }
  uint64_t long_messages_sent(int rank) { return tallies_[rank].sent; }
  std::vector<std::shared_ptr<Mail>> pending() const;
  // Changes while `mail` moves, or the long messages that it stands behind.
  uint64_t progress(const Mail& mail) const;

  std::vector<Trouble> troubles;
  uint64_t bytes_sent = 0;

 private:
  struct Offer {
    NoteHeader header;
    std::string data;
  };
  struct Tally {
    uint64_t sent = 0, accepted = 0;
    size_t riding = 0;  // bytes in offers that wait for their receive
  };

  void match(std::shared_ptr<Mail> receive, const NoteHeader& offer, std::string_view data);
  void check_reachable(const std::shared_ptr<Mail>& mail);

  Roster& roster_;
  Ledger& ledger_;
  uint64_t next_ticket_ = 0;
  std::unordered_map<uint64_t, std::shared_ptr<Mail>> offered_;
  std::multimap<int64_t, std::shared_ptr<Mail>> receives_;  // by tag, then by age
  std::multimap<int64_t, Offer> offers_;
  std::list<std::shared_ptr<Mail>> under_way_;
  std::unordered_map<int, Tally> tallies_;
  std::set<int> gone_;
};

}  // namespace shoal
