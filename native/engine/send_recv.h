// Matches a group's sends with its receives.
//
// A send starts as an *offer*, a control message with its tag and size. The receiver matches offers with
// receives in their order of arrival, and *accepts* them. Between two ranks, the n-th acceptance with a tag
// belongs to the n-th offer with that tag. So a receive that knows its source can accept ahead of the offer,
// and then the send needs no round trip.
//
// A short message is *eager*: its data travels in the offer. A long one is sent only after the acceptance, as
// a *payload* on the send/recv channel. So an unmatched message blocks nothing, and unmatched eager data is
// bounded.
#pragma once

#include <list>
#include <map>
#include <unordered_map>

#include "engine/membership.h"
#include "engine/request.h"
#include "reduce/dtype.h"

namespace shoal {

constexpr int kAnySource = -1;

struct SendRecv : Request {
  SendRecv(bool sending, Bytes buffer, Dtype dtype, int rank, int64_t tag)
      : sending(sending), buffer(buffer), dtype(dtype), rank(rank), tag(tag) {}

  const bool sending;
  const Bytes buffer;
  const Dtype dtype;
  int rank;  // the other side, once it is known
  const int64_t tag;

  // The group's timeout runs only once somebody waits, so that a receive can be posted long ahead.
  std::atomic<int> waiters = 0;
  bool is_eager = false;
  bool has_accepted = false;    // for a receive
  bool awaits_payload = false;  // for a matched receive, until the sender announces its payload
  Message message;
  uint64_t send_id = 0;
  uint64_t position = 0;  // a send's number among the payloads to its destination
};

class SendRecvMatcher {
 public:
  // Why `op` cannot finish: its peer is gone, or, if `mismatch` is set, has sent something that does not fit.
  struct PendingError {
    std::shared_ptr<SendRecv> op;
    std::string mismatch;
  };

  SendRecvMatcher(Membership& members, RequestTracker& tracker) : members_(members), tracker_(tracker) {}

  void post(std::shared_ptr<SendRecv> op);
  void on_offer(const ControlHeader& header, std::string_view data);
  void on_accept(const ControlHeader& header);
  void on_payload(const ControlHeader& header);
  // `rank` has left. It will take only the first `expected` of the payloads sent to it.
  void on_gone(int rank, uint64_t expected = UINT64_MAX);
  bool advance();
  void fail_all(const Error& error);
  // Fails `op` alone. It returns false instead if `op` has been matched, and so concerns another rank too.
  bool fail_unmatched(SendRecv& op, const Error& error);

  bool idle() const { return sends_.empty() && receives_.empty() && in_flight_.empty(); }
  bool has_in_flight() const { return !in_flight_.empty(); }
  uint64_t payloads_expected(int rank) { return counters_[rank].payloads_expected; }
  std::vector<std::shared_ptr<SendRecv>> pending() const;
  // Returns a number that changes while `op` moves, or while the long messages ahead of it do.
  uint64_t progress(const SendRecv& op) const;

  std::vector<PendingError> errors;
  uint64_t bytes_sent = 0;

 private:
  struct Offer {
    ControlHeader header;
    std::string data;
  };
  struct PeerCounters {
    uint64_t payloads_sent = 0, payloads_expected = 0;
    size_t eager_bytes = 0;  // bytes in offers that wait for their receive
  };

  using RankAndTag = std::pair<int, int64_t>;

  void post_send(std::shared_ptr<SendRecv> send);
  void post_receive(std::shared_ptr<SendRecv> receive);
  bool may_accept_ahead(const SendRecv& receive) const;
  void accept(SendRecv& receive);
  void finish_send(std::shared_ptr<SendRecv> send, const ControlHeader& acceptance);
  bool check_fit(const std::shared_ptr<SendRecv>& op, const ControlHeader& other);
  void match(std::shared_ptr<SendRecv> receive, const ControlHeader& offer, std::string_view data);
  void check_reachable(const std::shared_ptr<SendRecv>& op);

  Membership& members_;
  RequestTracker& tracker_;
  uint64_t next_send_id_ = 0;
  // Entries with equal keys are in order of age.
  std::multimap<RankAndTag, std::shared_ptr<SendRecv>> sends_;  // not accepted yet
  std::multimap<RankAndTag, ControlHeader> acceptances_;        // those that have come ahead of their sends
  std::multimap<int64_t, std::shared_ptr<SendRecv>> receives_;  // unmatched, by tag
  std::multimap<int64_t, Offer> offers_;                        // other ranks' unmatched sends, by tag
  std::list<std::shared_ptr<SendRecv>> in_flight_;
  std::unordered_map<int, PeerCounters> counters_;
  std::set<int> gone_;
};

}  // namespace shoal
