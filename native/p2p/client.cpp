#include "p2p/client.h"

namespace shoal::p2p {
namespace {

constexpr size_t kWindow = 16 * MiB;

}  // namespace

void Client::add(WorkItem item) {
  (item.is_notification || item.job->is_short() ? short_jobs_ : long_jobs_).push_back(std::move(item));
}

std::vector<Client::WorkItem> Client::take_waiting() {
  std::vector<WorkItem> all;
  for (std::deque<WorkItem>* queue : {&short_jobs_, &long_jobs_})
    std::ranges::move(std::exchange(*queue, {}), std::back_inserter(all));
  return all;
}

void Client::cancel(const Remote* remote, const Error& error) {
  // A notification that was sent before its peer's removal is still delivered.
  const auto cancel = [&](Job& job, bool is_notification) {
    if (!remote || (job.remote.get() == remote && !is_notification)) job.cancel(error);
  };
  for (const std::deque<WorkItem>* queue : {&short_jobs_, &long_jobs_}) {
    for (const WorkItem& item : *queue) cancel(*item.job, item.is_notification);
  }
  for (Request& request : requests_) cancel(*request.job, !request.chunk);
}

void Client::drop_cancelled() {
  for (std::deque<WorkItem>* queue : {&short_jobs_, &long_jobs_}) {
    std::erase_if(*queue, [](const WorkItem& item) {
      if (!item.job->is_cancelled()) return false;
      if (item.is_notification) item.job->end();
      return true;
    });
  }
}

// ---- Starting

bool Client::start_next() {
  if (requests_.size() >= kMaxRequests) return false;
  std::deque<WorkItem>& queue = short_jobs_.empty() ? long_jobs_ : short_jobs_;
  if (queue.empty() || (short_jobs_.empty() && long_bytes_ >= kWindow)) return false;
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
  request.id = worker_.next_id++;
  if (chunk && !job->is_short()) long_bytes_ += chunk->size;
  if (chunk && DirectCopy::is_possible(connection_, *job, *chunk)) {
    request.direct.emplace(connection_, leases_, worker_.device_queues, *job, *chunk);
  } else if (chunk) {
    prepare_payload(request);
  }
  if (bool moved = false; advance(request, moved)) requests_.pop_back();
}

void Client::prepare_payload(Request& request) {
  Payload& payload = request.payload.emplace(worker_);
  for (const Piece& piece : request.chunk->pieces) payload.add(*piece.local, piece.local_offset, piece.size);
  payload.prepare(request.job->is_write);
}

void Client::send_notification(Request& request) {
  constexpr size_t kPart = Link::kMaxControlSize - sizeof(Header);
  std::string_view text = *request.job->notification;
  while (text.size() > kPart) connection_.send(make_message({Kind::text}).append(take_bytes(text, kPart)));
  connection_.send(make_message({.kind = Kind::notification, .id = request.id}).append(text));
}

void Client::send_request(Request& request) {
  const Job& job = *request.job;
  const auto [pieces, size, is_mapped] = *request.chunk;
  const bool travels_inline = is_inline(pieces.size(), size), carries_data = travels_inline && job.is_write;
  std::string message =
      make_message({job.is_write ? Kind::write : Kind::read, uint32_t(pieces.size()), request.id},
                   pieces.size() * sizeof(Range) + (carries_data ? size : 0));
  for (const Piece& piece : pieces) put(message, Range{piece.remote->key, piece.remote_offset, piece.size});
  if (carries_data) request.payload->pack(message);
  request.carries_notification =
      job.is_write && job.is_short() && job.notification && job.notification->size() <= kMaxInlineText;
  if (request.carries_notification) message += *job.notification;
  connection_.send(std::move(message));
  if (!travels_inline) request.payload->post(connection_, request.id, job.is_write);
}

// ---- Making progress

void Client::on_control(Header header, std::string_view message) {
  if (header.kind == Kind::grant) return leases_.on_grant(header, message);
  if (header.kind == Kind::recall) return leases_.on_recall(header, message);
  const auto request = std::ranges::find(requests_, header.id, &Request::id);
  if (request == requests_.end() || request->phase != Request::Phase::moving) return;
  if (request->direct || (header.kind == Kind::refusal && !request->chunk)) reject_message();
  if (header.kind == Kind::refusal) {
    const auto [refusal, range] = take<RefusalInfo>(message);
    if (range >= request->chunk->pieces.size()) reject_message();
    const std::string why = explain(refusal, *request->chunk->pieces[range].remote);
    request->job->fail(refusal == Refusal::copy_failed ? Error(Fault::system, why, ": ", message)
                                                       : Error(Fault::mismatch, why));
  } else if (request->chunk && !request->job->is_write) {
    request->payload->unpack(message);
    request->payload->store();
  }
  if (request->payload) request->payload->stop();
  request->phase = Request::Phase::ending;
}

void Client::give_up(Request& request) {
  if (connection_.peer->loss) request.job->fail(lost(*request.job->remote, *connection_.peer->loss));
  if (request.payload) request.payload->stop();
  if (request.payload && request.phase == Request::Phase::moving)
    connection_.send(make_message({.kind = Kind::cancel, .id = request.id}));
  request.phase = Request::Phase::ending;
}

bool Client::advance_direct(Request& request) {
  if (request.phase == Request::Phase::preparing) {
    // A round copies a limited amount, so that this worker still reads messages and others get chunks.
    if (copied_ >= Job::kMaxChunkSize || !request.direct->start()) return false;
    if (request.direct->is_refused()) {
      request.direct.reset();
      prepare_payload(request);
      return true;
    }
    copied_ += request.chunk->size;
    request.phase = Request::Phase::moving;
    advance_direct(request);
    return true;
  }
  if (request.direct->is_busy()) return false;
  request.phase = Request::Phase::ending;
  return true;
}

bool Client::advance_payload(Request& request) {
  Payload& payload = *request.payload;
  if (request.phase == Request::Phase::preparing) {
    if (payload.is_busy()) return false;
    request.phase = payload.failure().empty() ? Request::Phase::moving : Request::Phase::ending;
    if (payload.failure().empty()) send_request(request);
    return true;
  }
  // In all other cases, a reply or the loss of the connection ends the request.
  if (request.job->is_write || (payload.status() != Status::done && payload.status() != Status::truncated))
    return false;
  payload.status() == Status::done
      ? payload.store()
      : request.job->fail(lost(*request.job->remote, cut_off("its data had the wrong length")));
  request.phase = Request::Phase::ending;
  return true;
}

bool Client::advance(Request& request, bool& moved) {
  using enum Request::Phase;
  Job& job = *request.job;
  const bool is_wanted = !connection_.peer->loss && !job.is_cancelled();
  // Data that arrived before the peer was lost still counts.
  if (request.phase == moving || (request.phase == preparing && is_wanted)) {
    if (request.chunk) {
      moved |= request.direct ? advance_direct(request) : advance_payload(request);
    } else if (request.phase == preparing) {
      send_notification(request);
      request.phase = moving;
    }
  }
  if (request.phase != ending && !is_wanted) give_up(request);
  if (request.phase != ending || (request.payload && request.payload->is_busy()) ||
      (request.direct && request.direct->is_busy())) {
    return false;
  }
  finish(request);
  return moved = true;
}

void Client::finish(Request& request) {
  Job& job = *request.job;
  if (!request.chunk) return job.end();
  if (request.direct) request.direct->finish();
  if (request.payload && !request.payload->failure().empty()) {
    job.fail(Error(Fault::system, explain(Refusal::copy_failed, *request.chunk->pieces[0].local), ": ",
                   request.payload->failure()));
  }
  request.payload.reset();
  request.direct.reset();
  if (!job.is_short()) long_bytes_ -= request.chunk->size;
  if (!job.finish_chunks()) return;
  job.owes_notification() && !request.carries_notification ? worker_.to_notify.push_back(request.job)
                                                           : job.end();
}

bool Client::advance(bool paused) {
  bool moved = false;
  copied_ = 0;
  for (auto next = requests_.begin(); next != requests_.end();) {
    next = advance(*next, moved) ? requests_.erase(next) : std::next(next);
  }
  if (paused) return drop_cancelled(), moved;
  while (copied_ < Job::kMaxChunkSize && start_next()) moved = true;
  return leases_.update() || moved;
}

}  // namespace shoal::p2p
