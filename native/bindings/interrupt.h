// Notices a Ctrl-C that Python cannot act on, because its main thread waits inside torch's C++.
//
// A handler in front of Python's records the SIGINT as pending, and has Python queue an `echo` signal too.
// The echo's Python handler clears that flag. So if the flag stays set, Python has handled neither signal.
#pragma once

namespace shoal {

// Call on the main thread, while Python's default handler is installed. A later signal.signal() undoes it.
void watch_interrupts(int echo);
void forget_interrupt();
bool interrupt_is_pending();

}  // namespace shoal
