#include "chip/machine.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "chip/chip.h"
#include "support/check.h"
#include "support/settings.h"

namespace foothill {
namespace {

constexpr int kDefaultDevices = 2;

int parse_device_count(const std::string& text) {
  int count = 0;
  const char* end = text.data() + text.size();
  const bool whole = std::from_chars(text.data(), end, count).ptr == end;
  require(whole && count >= 1 && count <= kMaxDevices,
          "FOOTHILL_DEVICES must be a whole number from 1 to ", kMaxDevices, ", but got '", text,
          "'");
  return count;
}

std::int64_t parse_capacity(const std::string& text) {
  constexpr std::array<std::pair<std::string_view, double>, 10> kUnits{{
      {"", 1},
      {"b", 1},
      {"kib", 0x1p10},
      {"mib", 0x1p20},
      {"gib", 0x1p30},
      {"tib", 0x1p40},
      {"kb", 1e3},
      {"mb", 1e6},
      {"gb", 1e9},
      {"tb", 1e12},
  }};
  double amount = 0;
  const char* end = text.data() + text.size();
  const char* rest = std::from_chars(text.data(), end, amount, std::chars_format::fixed).ptr;
  std::string unit;
  for (const char letter : std::string_view(rest, end)) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  for (const auto& [name, scale] : kUnits) {
    const double bytes = amount * scale;
    if (unit == name && bytes >= 1 && bytes <= 0x1p50) return static_cast<std::int64_t>(bytes);
  }
  fail("FOOTHILL_MEMORY must be a size from 1B to 1024TiB, such as 8GiB, in B, KiB, MiB, GiB, ",
       "TiB, KB, MB, GB or TB, but got '", text, "'");
}

}  // namespace

std::int64_t host_memory() {
  std::int64_t least = std::int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  // Each line is "id:controllers:path". Version 2 lists no controllers.
  for (std::string line; std::getline(groups, line);) {
    const bool version2 = line.starts_with("0::");
    if (!version2 && line.find(":memory:") == std::string::npos) continue;
    const std::filesystem::path root = version2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    std::filesystem::path group = line.substr(line.find(':', line.find(':') + 1) + 1);
    for (group = group.relative_path();; group = group.parent_path()) {
      std::ifstream file(root / group / (version2 ? "memory.max" : "memory.limit_in_bytes"));
      if (std::int64_t limit = 0; file >> limit) least = std::min(least, limit);
      if (group.empty()) break;
    }
  }
  return least;
}

namespace {

/// The ids in ASCEND_RT_VISIBLE_DEVICES, read as upstream does: up to the first stray character or
/// missing id. None if it is unset.
std::optional<std::vector<int>> visible_ids() {
  const char* text = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (text == nullptr) return std::nullopt;
  const std::string_view whole = text;
  std::vector<int> ids;
  for (const auto word :
       std::views::split(whole.substr(0, whole.find_first_not_of("0123456789,")), ',')) {
    int id = 0;
    if (std::from_chars(word.data(), word.data() + word.size(), id).ec != std::errc()) break;
    ids.push_back(id);
  }
  return ids;
}

/// The list ends at an id that no device has, and shows nothing unless it ascends.
int count_visible() {
  const auto ids = visible_ids();
  if (!ids) return installed_devices();
  static const int limit = read_setting("FOOTHILL_DEVICES") ? installed_devices() : kMaxDevices;
  int count = 0;
  for (const int id : *ids) {
    if (count > 0 && id <= (*ids)[count - 1]) return 0;
    if (id >= limit) break;
    ++count;
  }
  return count;
}

struct Visible {
  const int first = count_visible();
  std::atomic<int> now = first;
};

Visible& visible() {
  static Visible counts;
  return counts;
}

}  // namespace

int installed_devices() {
  static const int count = [] {
    if (const auto text = read_setting("FOOTHILL_DEVICES")) return parse_device_count(*text);
    int needed = kDefaultDevices;
    for (const int id : visible_ids().value_or(std::vector<int>())) {
      if (id < kMaxDevices) needed = std::max(needed, id + 1);
    }
    return needed;
  }();
  return count;
}

int device_count() { return visible().now.load(std::memory_order_relaxed); }

void recount_devices() { visible().now = std::min(visible().first, count_visible()); }

std::int64_t device_capacity() {
  static const std::int64_t capacity = [] {
    const auto text = read_setting("FOOTHILL_MEMORY");
    return text ? parse_capacity(*text)
                : std::min(current_chip().memory_bytes, host_memory() / installed_devices());
  }();
  return capacity;
}

}  // namespace foothill
