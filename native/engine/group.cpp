#include "engine/group.h"

#include "engine/wording.h"

namespace shoal {
namespace {

std::vector<int> host_labels(const Roster& roster) {
  std::vector<int> labels;
  for (int rank = 0; rank < roster.size(); ++rank) labels.push_back(roster.member(rank).host);
  return labels;
}

}  // namespace

Group::Group(Ledger& ledger, uint64_t id, std::string name, int rank, std::vector<Member> members,
             Duration timeout)
    : timeout(timeout),
      ledger_(ledger),
      roster_(id, std::move(name), rank, std::move(members)),
      layout_(host_labels(roster_), rank),
      mailbox_(roster_, ledger) {}

// ---- Running

void Group::submit(std::shared_ptr<Collective> collective) {
  if (closed_) return ledger_.finish(*collective, failure_->error);
  collective->number = submitted_++;
  queue_.push_back(std::move(collective));
  advance_collectives();
}

void Group::submit(std::shared_ptr<Mail> mail) {
  if (failure_) return ledger_.finish(*mail, failure_->error);
  mailbox_.post(std::move(mail));
  report_mail_trouble();
}

bool Group::advance() {
  bool moved = advance_collectives();
  if (mailbox_.has_under_way()) {
    moved |= mailbox_.advance();
    report_mail_trouble();
  }
  return moved;
}

bool Group::advance_collectives() {
  bool moved = false;
  while (!queue_.empty()) {
    Collective& current = *queue_.front();
    std::optional<Error> error;
    if (failure_ && current.number >= failure_->from) {
      error = failure_->error;
    } else {
      try {
        if (begun_ == finished_) begin(current);
        moved |= check_.advance();
        moved |= data_.advance();
        if (dispute_ || !check_.done() || !data_.done()) {
          error = find_error(current);
          if (!error) break;
        }
      } catch (const std::exception& problem) {
        error = Error(Fault::system, roster_.full_name(roster_.rank()) + " failed in " +
                                         wording::activity(roster_, current.call, current.number) + ": " +
                                         problem.what());
      }
    }
    end(std::move(error));
    moved = true;
  }
  return moved;
}

void Group::begin(Collective& collective) {
  ++begun_;
  check_.start(agree(check_, layout_, collective.call, dispute_));
  const Operation operation = collective.call.signature.operation;
  Choice& choice = taken[index_of(operation)] = wished[index_of(operation)];
  if (layout_.host_count() == 1) choice.out = Algorithm::automatic;
  if (layout_.max_per_host == 1) choice.up = Algorithm::automatic;
  data_.start(info(operation).run(data_, layout_, collective.call, choice));
}

void Group::end(std::optional<Error> error) {
  check_.stop();
  data_.stop();
  dispute_.reset();
  roll_call_.reset();
  const std::shared_ptr<Collective> collective = std::move(queue_.front());
  queue_.pop_front();
  begun_ = ++finished_;
  if (error) fail_from(collective->number, *error);
  ledger_.finish(*collective, std::move(error));
}

std::optional<Error> Group::find_error(const Collective& collective) {
  if (dispute_) {
    return Error(Fault::mismatch, wording::dispute(roster_, collective.call, collective.number, *dispute_));
  }
  auto departure = [&](int rank, std::string_view reason) {
    const std::string activity = wording::activity(roster_, collective.call, collective.number);
    return Error(Fault::peer, wording::departure(roster_, rank, reason, activity));
  };
  if (doom_ && collective.number >= doom_->from) return departure(doom_->rank, doom_->reason);
  // Any other fault comes of a mismatch or of another rank's failure, and the word of that is on its way.
  if (!doom_ && !check_.fault() && !data_.fault()) return std::nullopt;
  for (const Context* context : {&check_, &data_}) {
    for (const Message& message : context->messages()) {
      if (message.status == Status::peer_lost) return departure(message.rank, reason_gone(message.rank));
    }
  }
  return std::nullopt;
}

// ---- Timeouts

std::set<int> Group::awaited_ranks() const {
  std::set<int> ranks;
  for (const Context* context : {&check_, &data_}) {
    for (const Message& message : context->messages()) {
      if (message.status == Status::pending) ranks.insert(message.rank);
    }
  }
  return ranks;
}

// A collective's own timeout also runs while it is queued behind one that stands still.
std::optional<Duration> Group::expired_timeout(Time now) {
  const uint64_t progress = mix(finished_, check_.progress() + data_.progress());
  for (const auto& collective : queue_) {
    if (!collective->timeout && collective != queue_.front()) continue;
    const Duration limit = collective->timeout.value_or(timeout);
    if (collective->stall.measure(progress, now) >= limit) return limit;
  }
  return std::nullopt;
}

void Group::check_timeouts(Time now) {
  for (const auto& mail : mailbox_.pending()) {
    if (mail->waiters == 0) {
      mail->stall = {};
    } else if (mail->stall.measure(mailbox_.progress(*mail), now) >= timeout) {
      return fail(impatience(*mail, timeout));
    }
  }
  if (begun_ == finished_) return;
  Collective& current = *queue_.front();
  const std::optional<Duration> expired = expired_timeout(now);
  if (!expired) return roll_call_.reset();
  if (!roll_call_) roll_call_.emplace(roster_, current.number, awaited_ranks(), now);
  if (!roll_call_->over(now)) return;
  const std::string activity = wording::activity(roster_, current.call, current.number);
  for (int rank : roll_call_->silent) {  // A stopped rank in between may have kept the news from this one.
    if (!roster_.peer(rank)->loss) continue;
    return fail(Error(Fault::peer, wording::departure(roster_, rank, reason_gone(rank), activity)));
  }
  fail(Error(Fault::timeout, wording::timeout(roster_, *expired, activity,
                                              wording::missing(roster_, *roll_call_, awaited_ranks()))));
}

Error Group::impatience(const Request& request, Duration limit) const {
  if (const auto* mail = dynamic_cast<const Mail*>(&request)) {
    return Error(Fault::timeout, wording::timeout(roster_, limit, wording::activity(roster_, *mail),
                                                  wording::missing(roster_, *mail)));
  }
  const auto& collective = static_cast<const Collective&>(request);
  const std::set<int> awaited = awaited_ranks();
  return Error(
      Fault::timeout,
      wording::timeout(roster_, limit, wording::activity(roster_, collective.call, collective.number),
                       awaited.empty() ? "it is still running" : "it waits for " + roster_.names(awaited)));
}

// ---- Trouble

void Group::on_note(const NoteHeader& header, std::string_view body, std::shared_ptr<Peer> peer) {
  if (header.from < 0 || header.from >= roster_.size()) return;
  roster_.meet(header.from, std::move(peer));
  switch (header.kind) {
    case NoteKind::hello:
      return tell_of_trouble(header.from);
    case NoteKind::failed:
      return fail_from(header.number, Error(static_cast<Fault>(header.detail), std::string(body)));
    case NoteKind::doomed:
      if (header.detail < 0 || header.detail >= roster_.size()) return;
      return doom({header.number, header.detail, std::string(body)});
    case NoteKind::left:
      gone_.emplace(header.from, body);
      doom({header.number, header.from, std::string(body)});
      mailbox_.on_gone(header.from, header.size);
      break;
    case NoteKind::ask:
      return RollCall::answer(roster_, header, submitted_ > header.number, awaited_ranks());
    case NoteKind::answer:
      if (roll_call_) roll_call_->on_answer(header, body);
      return;
    case NoteKind::offer:
      if (!failure_) mailbox_.on_offer(header, body);
      break;
    case NoteKind::accept:
      return mailbox_.on_accept(header);
  }
  report_mail_trouble();
}

void Group::on_lost(const Peer& peer) {
  for (int rank : std::vector(roster_.contacts())) {
    if (roster_.peer(rank) != &peer) continue;
    doom({UINT64_MAX, rank, reason_gone(rank)});
    mailbox_.on_gone(rank);
  }
  report_mail_trouble();
}

std::string Group::reason_gone(int rank) const {
  if (const auto said = gone_.find(rank); said != gone_.end()) return said->second;
  const Peer* peer = roster_.peer(rank);
  return wording::reason(peer && peer->loss ? *peer->loss : Loss{});
}

void Group::report_mail_trouble() {
  if (mailbox_.troubles.empty()) return;
  for (const auto& [mail, mismatch] : std::exchange(mailbox_.troubles, {})) {
    if (mail->done()) continue;
    const std::string activity = wording::activity(roster_, *mail);
    if (!mismatch.empty())
      return fail(Error(Fault::mismatch, "ranks disagree in " + activity + ": " + mismatch));
    // A receive from any source fails once all are gone. The first to go is the likeliest cause.
    const int first = doom_ ? doom_->rank : (roster_.rank() + 1) % roster_.size();
    const int rank = mail->rank == kAnySource ? first : mail->rank;
    const Error error(Fault::peer, wording::departure(roster_, rank, reason_gone(rank), activity));
    // A receive that was posted ahead, and is never needed, is no failure of the group.
    if (mail->waiters > 0 || !mailbox_.fail_unmatched(*mail, error)) fail_for_mail(error);
  }
}

void Group::fail_for_mail(const Error& error) {
  // A collective that the departed rank may have finished can still end well.
  const bool departed = error.fault() == Fault::peer && doom_;
  if (!failure_) fail_from(departed ? std::max(finished_, doom_->from) : finished_, error);
}

void Group::doom(Doom news) {
  // No rank can have finished a collective that this one has not begun.
  news.from = std::min(news.from, begun_);
  if (doom_ && doom_->from <= news.from) return;
  doom_ = std::move(news);
  if (!failure_) tell_of_trouble(std::nullopt);
}

void Group::fail_from(uint64_t from, const Error& error) {
  if (failure_ && failure_->from <= from) return;
  failure_ = Failure{from, error};
  tell_of_trouble(std::nullopt);
  mailbox_.fail_all(error);
  while (!queue_.empty() && queue_.front()->number >= from) end(error);
}

void Group::tell_of_trouble(std::optional<int> rank) {
  auto tell = [&](const NoteHeader& header, std::string_view body) {
    rank ? roster_.notify(*rank, header, body) : roster_.notify_contacts(header, body);
  };
  if (failure_) {
    tell({NoteKind::failed, static_cast<int32_t>(failure_->error.fault()), failure_->from},
         failure_->error.what());
  } else if (doom_) {
    tell({NoteKind::doomed, doom_->rank, doom_->from}, doom_->reason);
  }
}

void Group::close(std::string_view earlier_error) {
  if (std::exchange(closed_, true)) return;
  const std::string reason = wording::reason_for_leaving(earlier_error);
  if (!queue_.empty()) {
    const std::string activity = wording::activity(roster_, queue_.front()->call, queue_.front()->number);
    fail(Error(Fault::peer, wording::departure(roster_, roster_.rank(), reason, activity)));
  }
  for (const auto& mail : mailbox_.pending()) {
    if (mail->message.status != Status::pending) continue;
    fail(Error(Fault::peer,
               wording::departure(roster_, roster_.rank(), reason, wording::activity(roster_, *mail))));
  }
  for (int rank : roster_.contacts()) {
    roster_.notify(rank, {NoteKind::left, 0, finished_, mailbox_.long_messages_sent(rank)}, reason);
  }
  failure_ = Failure{0, Error(Fault::aborted, "this rank has closed its end" + roster_.on_group())};
  mailbox_.fail_all(failure_->error);
  roster_.disconnect();
}

}  // namespace shoal
