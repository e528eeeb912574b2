// Notices a Ctrl-C that Python cannot act on, because its main thread waits inside torch's C++.
//
// A handler in front of Python's marks the SIGINT, and has Python queue an `echo` signal as well. The echo's
// Python handler takes the mark away, so a mark that stays means that Python has handled neither.
#pragma once

namespace shoal {

// Call on the main thread, while Python's default handler is installed. A later signal.signal() undoes it.
void watch_interrupts(int echo);
void forget_interrupt();
bool interrupt_is_pending();

}  // namespace shoal
