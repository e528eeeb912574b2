// Wraps epoll. A Poller calls a handler for each ready descriptor, and is itself a descriptor to sleep on.
#pragma once

#include <sys/epoll.h>

#include <functional>

#include "base/descriptor.h"
#include "base/error.h"

namespace shoal {

class Poller {
 public:
  // The Poller watches a descriptor while its Watch exists. A handler may destroy any Watch, even its own.
  class Watch {
   public:
    Watch(Poller& poller, int number, uint32_t events, std::function<void()> handler)
        : poller_(poller), number_(number), handler_(std::move(handler)) {
      epoll_event event{events, {.ptr = this}};
      if (epoll_ctl(poller.number(), EPOLL_CTL_ADD, number, &event) != 0) throw_errno("watch a socket");
    }
    Watch(const Watch&) = delete;
    ~Watch() {
      epoll_ctl(poller_.number(), EPOLL_CTL_DEL, number_, nullptr);
      for (int index = 0; index < poller_.ready_count_; ++index) {
        if (poller_.ready_[index].data.ptr == this) poller_.ready_[index].data.ptr = nullptr;
      }
    }

    void change(uint32_t events) {
      epoll_event event{events, {.ptr = this}};
      epoll_ctl(poller_.number(), EPOLL_CTL_MOD, number_, &event);
    }

   private:
    friend class Poller;
    Poller& poller_;
    const int number_;
    const std::function<void()> handler_;
  };

  int number() const { return epoll_.number(); }

  // Calls the handlers of the descriptors that are ready now, and says whether there were any.
  bool dispatch() {
    ready_count_ = epoll_wait(number(), ready_, std::size(ready_), 0);
    for (int index = 0; index < ready_count_; ++index) {
      if (auto* watch = static_cast<Watch*>(ready_[index].data.ptr)) std::function(watch->handler_)();
    }
    return std::exchange(ready_count_, 0) > 0;
  }

 private:
  Descriptor epoll_{"create an epoll descriptor", [] { return epoll_create1(EPOLL_CLOEXEC); }};
  epoll_event ready_[64];
  int ready_count_ = 0;
};

}  // namespace shoal
