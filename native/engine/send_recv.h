// Matches a group's sends with its receives.
//
// A send starts as an *offer*, a control message with its tag and size. The receiver matches offers with
// receives in their order of arrival, and *accepts* them. A short message is *eager*: its data travels in the
// offer. A long one is sent only after the acceptance, on the send/recv channel, where its receive is posted
// by then. So an unmatched message blocks nothing, and unmatched eager data is bounded.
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
  Message message;
  uint64_t send_id = 0;
  uint64_t position = 0;  // a receive's number among the long messages from its source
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
  // `rank` has left. Of the long messages accepted from it, only the first `delivered` will arrive.
  void on_gone(int rank, uint64_t delivered = UINT64_MAX);
  bool advance();
  void fail_all(const Error& error);
  // Fails `op` alone. It returns false instead if `op` has been matched, and so concerns another rank too.
  bool fail_unmatched(SendRecv& op, const Error& error);

  bool idle() const { return sends_.empty() && receives_.empty() && in_flight_.empty(); }
  bool has_in_flight() const { return !in_flight_.empty(); }
  uint64_t long_messages_sent(int rank) { return counters_[rank].sent; }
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
    uint64_t sent = 0, accepted = 0;
    size_t eager_bytes = 0;  // bytes in offers that wait for their receive
  };

  void match(std::shared_ptr<SendRecv> receive, const ControlHeader& offer, std::string_view data);
  void check_reachable(const std::shared_ptr<SendRecv>& op);

  Membership& members_;
  RequestTracker& tracker_;
  uint64_t next_send_id_ = 0;
  std::unordered_map<uint64_t, std::shared_ptr<SendRecv>> sends_;  // this rank's unaccepted sends, by id
  std::multimap<int64_t, std::shared_ptr<SendRecv>> receives_;     // by tag, then by age
  std::multimap<int64_t, Offer> offers_;                           // other ranks' unmatched sends, by tag
  std::list<std::shared_ptr<SendRecv>> in_flight_;
  std::unordered_map<int, PeerCounters> counters_;
  std::set<int> gone_;
};

}  // namespace shoal
