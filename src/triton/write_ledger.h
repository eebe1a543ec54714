#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

namespace foothill::triton {

/// Knows which program of a launch first wrote each byte, and so finds two that write different
/// values to one. It keeps stretches, so a write costs the same whatever its length.
class WriteLedger {
 public:
  struct Conflict {
    std::int64_t address;
    std::int64_t program;  ///< The other one.
  };

  /// Copies the bytes. Any thread may call it.
  std::optional<Conflict> write(std::int64_t program, std::byte* to, const std::byte* from,
                                std::int64_t size);

 private:
  static constexpr std::int64_t kPageBytes = 1 << 15;

  struct Stretch {
    std::uint16_t begin;
    std::uint16_t end;
    std::int32_t program;
  };
  using Page = std::vector<Stretch>;  ///< In order, and disjoint.
  struct alignas(64) Shard {
    std::mutex mutex;
    std::unordered_map<std::int64_t, Page> pages;
  };

  /// `to` and `from` are where the stretch begins.
  static std::optional<Conflict> enter(Page& page, Stretch stretch, const std::byte* to,
                                       const std::byte* from);

  std::array<Shard, 31> shards_;
};

}  // namespace foothill::triton
