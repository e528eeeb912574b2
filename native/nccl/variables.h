// Reads the plugin's environment variables.
#pragma once

#include <sstream>
#include <vector>

#include "base/error.h"

namespace shoal::nccl {

// Returns the value without spaces. It is empty if the variable is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  std::string text = value ? value : "";
  std::erase(text, ' ');
  return text;
}

inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

[[noreturn]] inline void refuse(const char* name, const std::string& advice) {
  throw Error(Fault::usage, name, "=", variable(name), " is not valid; ", advice);
}

}  // namespace shoal::nccl
