#include "p2p/client.h"

namespace shoal::p2p {
namespace {

constexpr size_t kWindow = 16 * MiB;

}  // namespace

void Client::add(Errand errand) {
  (errand.is_notification || errand.job->is_short() ? short_ : long_).push_back(std::move(errand));
}

std::vector<Client::Errand> Client::take_waiting() {
  std::vector<Errand> all;
  for (std::deque<Errand>* queue : {&short_, &long_})
    std::ranges::move(std::exchange(*queue, {}), std::back_inserter(all));
  return all;
}

void Client::cancel(const Remote* remote, const Error& error) {
  // What has been said to a peer before its removal is still delivered.
  const auto cancel = [&](Job& job, bool is_notification) {
    if (!remote || (job.remote.get() == remote && !is_notification)) job.cancel(error);
  };
  for (const std::deque<Errand>* queue : {&short_, &long_}) {
    for (const Errand& errand : *queue) cancel(*errand.job, errand.is_notification);
  }
  for (Request& request : requests_) cancel(*request.job, !request.chunk);
}

void Client::drop_cancelled() {
  for (std::deque<Errand>* queue : {&short_, &long_}) {
    std::erase_if(*queue, [](const Errand& errand) {
      if (!errand.job->is_cancelled()) return false;
      if (errand.is_notification) errand.job->end();
      return true;
    });
  }
}

// ---- Starting

bool Client::start_next() {
  if (requests_.size() >= kMaxRequests) return false;
  std::deque<Errand>& queue = short_.empty() ? long_ : short_;
  if (queue.empty() || (short_.empty() && long_bytes_ >= kWindow)) return false;
  const auto [job, is_notification] = queue.front();
  const Chunk* chunk = is_notification ? nullptr : job->take();
  if (!job->has_more()) queue.pop_front();
  if (chunk || is_notification) start(job, chunk);
  return true;
}

void Client::start(std::shared_ptr<Job> job, const Chunk* chunk) {
  Request& request = requests_.emplace_back();
  request.job = job;
  request.chunk = chunk;
  request.id = desk_.next_id++;
  if (chunk && !job->is_short()) long_bytes_ += chunk->size;
  if (chunk && Direct::is_possible(line_, *job, *chunk)) {
    request.direct.emplace(line_, leases_, *job, *chunk);
  } else if (chunk) {
    Cargo& cargo = request.cargo.emplace(desk_);
    for (const Piece& piece : chunk->pieces) cargo.add(*piece.local, piece.local_offset, piece.size);
    cargo.prepare(job->is_write);
  }
  if (bool moved = false; advance(request, moved)) requests_.pop_back();
}

void Client::send_notification(Request& request) {
  constexpr size_t kPart = Link::kLargestNote - sizeof(Header);
  std::string_view text = *request.job->notification;
  while (text.size() > kPart) line_.send(Line::begin({Kind::text}).append(take_bytes(text, kPart)));
  line_.send(Line::begin({Kind::notification, 0, request.id}).append(text));
}

void Client::send_request(Request& request) {
  const Job& job = *request.job;
  const auto [pieces, size] = *request.chunk;
  const bool travels_inline = is_inline(pieces.size(), size), carries_data = travels_inline && job.is_write;
  std::string note =
      Line::begin({job.is_write ? Kind::write : Kind::read, uint32_t(pieces.size()), request.id},
                  pieces.size() * sizeof(Range) + (carries_data ? size : 0));
  for (const Piece& piece : pieces) put(note, Range{piece.remote->key, piece.remote_offset, piece.size});
  if (carries_data) request.cargo->pack(note);
  request.has_rider =
      job.is_write && job.is_short() && job.notification && job.notification->size() <= kLargestRider;
  if (request.has_rider) note += *job.notification;
  line_.send(std::move(note));
  if (!travels_inline) request.cargo->post(line_, request.id, job.is_write);
}

// ---- Going on

void Client::on_note(Header header, std::string_view note) {
  if (header.kind == Kind::grant) return leases_.on_grant(header, note);
  if (header.kind == Kind::recall) return leases_.on_recall(header, note);
  const auto request = std::ranges::find(requests_, header.id, &Request::id);
  if (request == requests_.end() || request->phase != Request::Phase::moving) return;
  if (request->direct || (header.kind == Kind::refusal && !request->chunk)) reject_note();
  if (header.kind == Kind::refusal) {
    const auto [refusal, range] = take<Complaint>(note);
    if (range >= request->chunk->pieces.size()) reject_note();
    const std::string why = explain(refusal, *request->chunk->pieces[range].remote);
    request->job->fail(refusal == Refusal::broken ? Error(Fault::system, why + ": " + std::string(note))
                                                  : Error(Fault::mismatch, why));
  } else if (request->chunk && !request->job->is_write) {
    request->cargo->unpack(note);
    request->cargo->store();
  }
  if (request->cargo) request->cargo->stop();
  request->phase = Request::Phase::ending;
}

void Client::give_up(Request& request) {
  if (line_.peer->loss) request.job->fail(lost(*request.job->remote, *line_.peer->loss));
  if (request.cargo) request.cargo->stop();
  if (request.cargo && request.phase == Request::Phase::moving)
    line_.send(Line::begin({Kind::cancel, 0, request.id}));
  request.phase = Request::Phase::ending;
}

bool Client::advance_direct(Request& request) {
  if (request.phase == Request::Phase::preparing) {
    // Copies take time, in which the lane hears nothing and other lanes could share the work.
    if (copied_ >= Job::kLargestChunk || !request.direct->start()) return false;
    copied_ += request.chunk->size;
    request.phase = Request::Phase::moving;
    advance_direct(request);
    return true;
  }
  if (request.direct->is_busy()) return false;
  request.phase = Request::Phase::ending;
  return true;
}

bool Client::advance_cargo(Request& request) {
  Cargo& cargo = *request.cargo;
  if (request.phase == Request::Phase::preparing) {
    if (cargo.is_busy()) return false;
    request.phase = cargo.failure().empty() ? Request::Phase::moving : Request::Phase::ending;
    if (cargo.failure().empty()) send_request(request);
    return true;
  }
  // All else ends with a note, or with the connection.
  if (request.job->is_write || (cargo.status() != Status::done && cargo.status() != Status::truncated))
    return false;
  cargo.status() == Status::done
      ? cargo.store()
      : request.job->fail(lost(*request.job->remote, {false, "its data had the wrong length"}));
  request.phase = Request::Phase::ending;
  return true;
}

bool Client::advance(Request& request, bool& moved) {
  using enum Request::Phase;
  Job& job = *request.job;
  const bool is_wanted = !line_.peer->loss && !job.is_cancelled();
  // What came before a loss counts.
  if (request.phase == moving || (request.phase == preparing && is_wanted)) {
    if (request.chunk) {
      moved |= request.direct ? advance_direct(request) : advance_cargo(request);
    } else if (request.phase == preparing) {
      send_notification(request);
      request.phase = moving;
    }
  }
  if (request.phase != ending && !is_wanted) give_up(request);
  if (request.phase != ending || (request.cargo && request.cargo->is_busy()) ||
      (request.direct && request.direct->is_busy())) {
    return false;
  }
  finish(request);
  return moved = true;
}

void Client::finish(Request& request) {
  Job& job = *request.job;
  if (!request.chunk) return job.end();
  if (request.direct && request.direct->has_failed())
    job.fail(lost(*job.remote, line_.peer->loss.value_or(Loss{})));
  if (request.cargo && !request.cargo->failure().empty()) {
    job.fail(Error(Fault::system, explain(Refusal::broken, *request.chunk->pieces[0].local) + ": " +
                                      std::string(request.cargo->failure())));
  }
  request.cargo.reset();
  request.direct.reset();
  if (!job.is_short()) long_bytes_ -= request.chunk->size;
  if (!job.settle()) return;
  job.owes_notification() && !request.has_rider ? desk_.to_notify.push_back(request.job) : job.end();
}

bool Client::advance(bool paused) {
  bool moved = false;
  copied_ = 0;
  for (auto next = requests_.begin(); next != requests_.end();) {
    next = advance(*next, moved) ? requests_.erase(next) : std::next(next);
  }
  if (paused) return drop_cancelled(), moved;
  while (copied_ < Job::kLargestChunk && start_next()) moved = true;
  return leases_.tend() || moved;
}

}  // namespace shoal::p2p
