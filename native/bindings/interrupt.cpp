#include "bindings/interrupt.h"

#include <Python.h>
#include <signal.h>

#include <atomic>

namespace shoal {
namespace {

void (*pythons_handler)(int) = nullptr;
int echo_signal = 0;
std::atomic<bool> pending = false;

void on_interrupt(int number) {
  pending = true;
  pythons_handler(number);
  PyErr_SetInterruptEx(echo_signal);  // safe in a signal handler
}

}  // namespace

void watch_interrupts(int echo) {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  // Another library may have put its handler in front of on_interrupt(). Wrapping that one would make a loop.
  if (pythons_handler && action.sa_handler != pythons_handler) return;
  pythons_handler = action.sa_handler;
  echo_signal = echo;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

void forget_interrupt() { pending = false; }
bool interrupt_is_pending() { return pending; }

}  // namespace shoal
