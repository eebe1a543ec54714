#include "support/cgroup.h"

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace foothill::cgroup {
namespace {

namespace fs = std::filesystem;
using Limit = std::optional<std::int64_t>;

struct Mount {
  bool is_version2;
  fs::path top;  ///< The group that is seen at the mount point.
  fs::path point;
};

bool lists(const std::string& names, const std::string& name) {
  return (',' + names + ',').find(',' + name + ',') != std::string::npos;
}

/// mountinfo writes a space or a backslash as a backslash and three octal digits.
std::string unescaped(std::string text) {
  for (auto at = text.find('\\'); at != std::string::npos && at + 4 <= text.size();
       at = text.find('\\', at + 1)) {
    int code = 0;
    std::from_chars(text.data() + at + 1, text.data() + at + 4, code, 8);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

std::vector<Mount> mounts_of(const fs::path& root, const std::string& controller) {
  std::vector<Mount> mounts;
  std::ifstream file(root / "proc/self/mountinfo");
  // Each line is "id parent device top point ... - type source options".
  for (std::string line; std::getline(file, line);) {
    std::istringstream stream(line);
    std::vector<std::string> words;
    for (std::string word; stream >> word;) words.push_back(word);
    const auto dash = std::ranges::find(words, "-");
    if (dash - words.begin() < 5 || words.end() - dash < 3) continue;
    const bool is_version2 = dash[1] == "cgroup2";
    if (is_version2 || (dash[1] == "cgroup" && lists(words.back(), controller))) {
      const fs::path point = unescaped(words[4]);
      mounts.push_back({is_version2, unescaped(words[3]), root / point.relative_path()});
    }
  }
  return mounts;
}

/// Empty if this process is in none.
fs::path own_group(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  // Each line is "id:controllers:path". Version 2 lists no controllers.
  for (std::string id, names, path;
       std::getline(file, id, ':') && std::getline(file, names, ':') && std::getline(file, path);) {
    if (lists(names, controller)) return path;
  }
  return {};
}

/// `read` gives the limit in one group's folder.
Limit least_limit(const fs::path& root, const std::string& controller,
                  Limit (*read)(const fs::path& folder, bool is_version2)) {
  Limit least;
  for (const Mount& mount : mounts_of(root, controller)) {
    const fs::path own = own_group(root, mount.is_version2 ? "" : controller);
    // In a namespace, a group is called "/" whatever the mount calls it.
    fs::path group = own == "/" ? "." : own.lexically_relative(mount.top);
    if (group.empty() || *group.begin() == "..") continue;
    for (;; group = group.parent_path()) {
      const Limit limit = read(mount.point / group, mount.is_version2);
      if (limit && (!least || *limit < *least)) least = limit;
      if (group.empty()) break;
    }
  }
  return least;
}

/// No limit is written as "max" or -1.
Limit next_limit(std::istream& file) {
  std::int64_t number = 0;
  return file >> number && number > 0 ? Limit(number) : std::nullopt;
}

Limit read_memory_limit(const fs::path& folder, bool is_version2) {
  std::ifstream file(folder / (is_version2 ? "memory.max" : "memory.limit_in_bytes"));
  return next_limit(file);
}

Limit read_cpu_quota(const fs::path& folder, bool is_version2) {
  std::ifstream file(folder / (is_version2 ? "cpu.max" : "cpu.cfs_quota_us"));
  const Limit quota = next_limit(file);
  if (!is_version2) file = std::ifstream(folder / "cpu.cfs_period_us");
  const Limit period = next_limit(file);
  if (!quota || !period) return std::nullopt;
  return (*quota - 1) / *period + 1;
}

}  // namespace

Limit memory_limit(std::string_view root) { return least_limit(root, "memory", read_memory_limit); }

Limit cpu_quota(std::string_view root) { return least_limit(root, "cpu", read_cpu_quota); }

}  // namespace foothill::cgroup
