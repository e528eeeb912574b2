#include "bindings/handles.h"

#include <list>

namespace shoal {
namespace {

Runtime* runtime = nullptr;

// Requests that Python has dropped while they were pending. They keep their buffers and group until done.
std::list<RequestHandle>& orphans() {
  static auto* const list = new std::list<RequestHandle>;
  return *list;
}

void bury_orphans(bool thoroughly) {
  // A long list is searched only in proportion to its length, lest each call cost more than the last.
  static size_t calls_skipped = 0;
  if (!thoroughly && ++calls_skipped < orphans().size() / 16) return;
  calls_skipped = 0;
  // Releasing a buffer runs Python code, which may come back here; so the list is left alone by then.
  std::list<RequestHandle> finished;
  for (auto next = orphans().begin(); next != orphans().end();) {
    if (const auto orphan = next++; orphan->done()) finished.splice(finished.end(), orphans(), orphan);
  }
}

template <class T>
struct RecyclingAllocator {
  using value_type = T;
  RecyclingAllocator() = default;
  template <class U>
  RecyclingAllocator(const RecyclingAllocator<U>&) {}
  T* allocate(size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { give_block(block, count * sizeof(T)); }
};

}  // namespace

Runtime& Runtime::current() {
  if (runtime && !runtime->inherited()) return *runtime;
  // After Python's own exit handlers, which may still communicate.
  if (!runtime) Py_AtExit([] { runtime && !runtime->inherited() ? runtime->engine.stop() : void(); });
  return *(runtime = new Runtime);
}

// ---- Groups

GroupHandle::GroupHandle(uint64_t id, std::string name, int rank, std::vector<Member> members, double timeout,
                         bool raw)
    : rank(rank), size(members.size()), raw(raw), timeout_(timeout) {
  check_rank("rank", rank, size);
  ReleasedGil released;
  group_ = engine().create_group(id, std::move(name), rank, std::move(members), from_seconds(timeout));
}

GroupHandle::~GroupHandle() {
  if (runtime_.inherited()) return;
  ReleasedGil released;
  runtime_.engine.close(*group_);
}

Engine& GroupHandle::engine() const {
  if (!runtime_.inherited()) return runtime_.engine;
  throw Error(Fault::usage, "this group belongs to the parent process; a forked child must make its own");
}

template <class Kind>
void GroupHandle::run(const std::shared_ptr<Kind>& request, Operands& operands) {
  Engine& engine = this->engine();
  operands.write_back_after(*request);
  bool done = without_gil([&] { return engine.run(*group_, request, kSignalCheck); });
  try {
    while (!done) {
      check_signals();
      done = without_gil([&] { return engine.wait(*request, kSignalCheck); });
    }
  } catch (const nb::python_error&) {
    // The caller gets its buffers back, so the call cannot go on; and without it the group cannot.
    const Roster& roster = group_->roster();
    fail(Error(Fault::aborted, roster.full_name(rank) + " was interrupted in a call" + roster.on_group()));
    throw;
  }
  if (!orphans().empty()) bury_orphans(false);
  if (request->error) throw *request->error;
}

template <class Kind>
nb::object GroupHandle::submit(std::shared_ptr<Kind> request, Operands& operands) {
  Engine& engine = this->engine();
  bury_orphans(false);
  operands.write_back_after(*request);
  without_gil([&] { engine.submit(*group_, request); });
  return nb::cast(RequestHandle(*this, std::move(request), std::move(operands)));
}

nb::object GroupHandle::issue(Call call, Operands& operands, bool async_op, std::optional<double> timeout) {
  auto collective = std::allocate_shared<Collective>(RecyclingAllocator<Collective>(), std::move(call));
  if (timeout) collective->timeout = from_seconds(*timeout);
  if (async_op) return submit(std::move(collective), operands);
  run(collective, operands);
  return nb::none();
}

nb::object GroupHandle::issue(std::shared_ptr<Mail> mail, Operands& operands, bool async_op) {
  if (async_op) return submit(std::move(mail), operands);
  mail->waiters = 1;
  run(mail, operands);
  return mail->sending ? nb::none() : nb::cast(mail->source);
}

void GroupHandle::fail(const Error& error) {
  Engine& engine = this->engine();
  without_gil([&] { engine.visit([&] { group_->fail(error); }); });
}

void GroupHandle::close() {
  if (runtime_.inherited()) return;
  Engine& engine = runtime_.engine;
  const auto last = without_gil([&] { return engine.visit([&] { return group_->last_collective(); }); });
  while (last && !without_gil([&] { return engine.wait(*last, kSignalCheck); })) check_signals();
  without_gil([&] { engine.close(*group_); });
  bury_orphans(true);
}

void GroupHandle::set_timeout(double seconds) {
  if (!(seconds > 0)) throw Error(Fault::usage, "a timeout must be more than 0 seconds");
  Engine& engine = this->engine();
  without_gil([&] { engine.visit([&] { group_->timeout = from_seconds(seconds); }); });
  timeout_ = seconds;
}

// ---- Requests

RequestHandle::RequestHandle(GroupHandle& group, std::shared_ptr<Request> request, Operands operands)
    : group_(group),
      group_object_(nb::find(group)),
      request_(std::move(request)),
      operands_(std::move(operands)) {}

RequestHandle::~RequestHandle() {
  if (request_ && !done()) orphans().push_back(std::move(*this));
}

void RequestHandle::wait(std::optional<double> timeout) {
  auto* mail = dynamic_cast<Mail*>(request_.get());
  if (!request_->done()) {
    Engine& engine = group_.engine();
    const Time end = timeout ? Clock::now() + from_seconds(*timeout) : Time::max();
    const std::unique_ptr<Mail, void (*)(Mail*)> awaited(timeout ? nullptr : mail,
                                                         [](Mail* left) { --left->waiters; });
    if (awaited) ++awaited->waiters;
    auto patience = [&] { return timeout ? std::min(kSignalCheck, end - Clock::now()) : kSignalCheck; };
    while (!without_gil([&] { return engine.wait(*request_, patience()); })) {
      check_signals();
      if (Clock::now() < end) continue;
      throw without_gil([&] {
        return engine.visit([&] { return group_.group().impatience(*request_, from_seconds(*timeout)); });
      });
    }
  }
  if (!request_->error) return;
  if (mail) {  // It may have ended alone, while nobody needed it.
    Engine& engine = group_.engine();
    without_gil([&] { engine.visit([&] { group_.group().fail_for_mail(*mail->error); }); });
  }
  throw *request_->error;
}

void RequestHandle::check() const {
  if (done() && request_->error) throw *request_->error;
}

void RequestHandle::set_timeout(double seconds) {
  auto* collective = dynamic_cast<Collective*>(request_.get());
  if (!collective) throw Error(Fault::usage, "only a collective can have a timeout of its own");
  Engine& engine = group_.engine();
  without_gil([&] { engine.visit([&] { collective->timeout = from_seconds(seconds); }); });
}

void RequestHandle::add_waiter() {
  if (auto* mail = dynamic_cast<Mail*>(request_.get())) ++mail->waiters;
}

std::optional<int> RequestHandle::source() const {
  return request_->done() && request_->source >= 0 ? std::optional(request_->source) : std::nullopt;
}

void RequestHandle::watch(std::shared_ptr<CompletionQueue> queue, uint64_t token) {
  if (std::exchange(watched_, true)) throw Error(Fault::usage, "a request can be watched only once");
  Engine& engine = group_.engine();
  without_gil([&] { engine.watch(*request_, std::move(queue), token); });
}

}  // namespace shoal
