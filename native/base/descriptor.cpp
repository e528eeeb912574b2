#include "base/descriptor.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "base/error.h"

namespace shoal {
namespace {

unsigned generation = 0;  // the number of forks that have led to this process

struct Registry {
  std::mutex mutex;
  std::vector<bool> is_open;
};

Registry& registry();

void close_inherited() {
  Registry& all = registry();
  for (size_t number = 0; number < all.is_open.size(); ++number) {
    if (all.is_open[number]) ::close(static_cast<int>(number));
    all.is_open[number] = false;
  }
  ++generation;
  all.mutex.unlock();
}

Registry& registry() {
  // Never destroyed: threads may close descriptors while the process exits.
  static Registry* const all = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, close_inherited);
    return new Registry;
  }();
  return *all;
}

}  // namespace

Descriptor::Descriptor(const std::function<int()>& open) {
  Registry& all = registry();
  std::lock_guard lock(all.mutex);
  number_ = open();
  if (number_ < 0) return;
  if (all.is_open.size() <= static_cast<size_t>(number_)) all.is_open.resize(number_ + 1);
  all.is_open[number_] = true;
}

Descriptor::Descriptor(const char* attempt, const std::function<int()>& open) : Descriptor(open) {
  if (number_ < 0) throw_errno(attempt);
}

void Descriptor::close() {
  if (number_ < 0) return;
  Registry& all = registry();
  std::lock_guard lock(all.mutex);
  all.is_open[number_] = false;
  ::close(std::exchange(number_, -1));
}

ForkGuard::ForkGuard() : generation_(generation) { registry(); }

bool ForkGuard::is_inherited() const { return generation_ != generation; }

void ForkGuard::check(const char* what) const {
  if (!is_inherited()) return;
  throw Error(Fault::usage, "this ", what,
              " belongs to the parent process; a forked child must make its own");
}

Doorbell::Doorbell()
    : descriptor_("create an eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }) {}

void Doorbell::ring() { eventfd_write(number(), 1); }

void Doorbell::clear() {
  eventfd_t rings;
  eventfd_read(number(), &rings);
}

}  // namespace shoal
