#pragma once

#include <stdexcept>

namespace foothill {

/// Thrown for a bad argument or setting. The message names the function, the argument, what was
/// expected and what came.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace foothill
