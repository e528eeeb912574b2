// The exception of the native core. The bindings raise each Fault as one of the classes in shoal.errors.
#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace shoal {

enum class Fault : uint8_t { usage, mismatch, peer, timeout, aborted, system };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

inline std::string errno_text(int code) {
  std::string text = std::generic_category().message(code);
  if (code == EMFILE) text += "; raise the limit with ulimit -n";
  return text;
}

[[noreturn]] inline void throw_errno(const std::string& attempt) {
  throw Error(Fault::system, "could not " + attempt + ": " + errno_text(errno));
}

}  // namespace shoal
