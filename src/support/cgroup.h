#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

/// The limits that a container puts on this process: the least over its control groups, of version
/// 1 or 2, and their parents. Nothing if there is none. `root` is where /proc and /sys are found.
namespace foothill::cgroup {

/// In bytes.
std::optional<std::int64_t> memory_limit(std::string_view root = "/");

/// In CPUs, rounded up.
std::optional<std::int64_t> cpu_quota(std::string_view root = "/");

}  // namespace foothill::cgroup
