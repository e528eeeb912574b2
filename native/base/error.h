// The exception of the native core. The bindings raise each Fault as one of the classes in shoal.errors.
#pragma once

#include <cerrno>
#include <concepts>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

namespace shoal {

enum class Fault : uint8_t { usage, mismatch, peer, timeout, aborted, system };

inline std::string to_text(std::string_view text) { return std::string(text); }
std::string to_text(std::integral auto number) { return std::to_string(number); }

// Joins strings and integers into one string.
[[gnu::cold]] std::string concat(const auto&... parts) { return (to_text(parts) + ...); }

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const auto&... message) : std::runtime_error(concat(message...)), fault_(fault) {}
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
  throw Error(Fault::system, "could not ", attempt, ": ", errno_text(errno));
}

}  // namespace shoal
