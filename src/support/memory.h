#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace foothill {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using AlignedBytes = std::unique_ptr<std::byte, Free>;

/// Uninitialised memory that starts a cache line, in huge pages if it is large.
AlignedBytes allocate_aligned(std::int64_t size);

/// Uninitialised, aligned working memory. It goes back to a small cache of its thread, because
/// fresh pages cost more than a small kernel does.
class Scratch {
 public:
  explicit Scratch(std::int64_t size);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  AlignedBytes memory_;
  std::int64_t capacity_ = 0;
};

}  // namespace foothill
