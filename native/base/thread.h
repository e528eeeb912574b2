// Starts a named thread with all signals blocked, so that they go to the application's threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace shoal {

std::thread start_thread(const char* name, auto work) {
  struct Blocked {
    Blocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~Blocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } blocked;
  std::thread thread(std::move(work));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace shoal
