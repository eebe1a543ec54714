#include "support/cgroup.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace foothill::test {
namespace {

/// A /proc and a /sys of the test's own.
class Cgroup : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& line) const {
    const std::filesystem::path path = root_ + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path, std::ios::app) << line << '\n';
  }
  void mount(const std::string& top, const std::string& point, const std::string& rest) const {
    write("/proc/self/mountinfo", "31 24 0:27 " + top + " " + point + " rw shared:9 - " + rest);
  }
  void join(const std::string& line) const { write("/proc/self/cgroup", line); }

  std::optional<std::int64_t> cpus() const { return cgroup::cpu_quota(root_); }
  std::optional<std::int64_t> bytes() const { return cgroup::memory_limit(root_); }

 private:
  std::string root_ = testing::TempDir() + "cgroup-XXXXXX";
};

TEST_F(Cgroup, MissingOrUnreadableFilesAreNoLimit) {
  EXPECT_EQ(cpus(), std::nullopt);
  write("/proc/self/mountinfo", "- cgroup2");
  mount("/", "/sys/fs/cgroup", "cgroup2 cgroup2 rw");
  join("0::/a/b/c");
  write("/sys/fs/cgroup/a/b/c/cpu.max", "max 100000");
  write("/sys/fs/cgroup/a/b/cpu.max", "100000 0");
  write("/sys/fs/cgroup/a/cpu.max", "");
  write("/sys/fs/cgroup/a/memory.max", "max");
  EXPECT_EQ(cpus(), std::nullopt);
  EXPECT_EQ(bytes(), std::nullopt);
}

TEST_F(Cgroup, TheLeastOfNestedLimitsIsRoundedUp) {
  mount("/", "/sys/fs/cgroup", "cgroup2 cgroup2 rw");
  join("0::/pods/pod:1/app");
  write("/sys/fs/cgroup/pods/other/cpu.max", "1000 100000");
  write("/sys/fs/cgroup/pods/pod:1/app/cpu.max", "400000 100000");
  EXPECT_EQ(cpus(), 4);
  write("/sys/fs/cgroup/pods/pod:1/cpu.max", "105000 50000");
  write("/sys/fs/cgroup/pods/cpu.max", "800000 100000");
  EXPECT_EQ(cpus(), 3);
  write("/sys/fs/cgroup/cpu.max", "1000 100000");
  EXPECT_EQ(cpus(), 1);
  write("/sys/fs/cgroup/pods/memory.max", "4096");
  write("/sys/fs/cgroup/pods/pod:1/app/memory.max", "8192");
  EXPECT_EQ(bytes(), 4096);
}

TEST_F(Cgroup, Version1MountsAContainersOwnGroup) {
  mount("/run\\134x2d1", "/sys/fs/cgroup/cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct");
  mount("/run\\134x2d1", "/sys/fs/cgroup/memory", "cgroup cgroup rw,memory");
  mount("/", "/sys/fs/cgroup/unified", "cgroup2 cgroup2 rw");
  mount("/another", "/mnt", "cgroup cgroup rw,cpu,cpuacct");
  join("5:cpuset:/elsewhere\n4:cpu,cpuacct:/run\\x2d1/job\n3:memory:/run\\x2d1\n0::/");
  const auto limit = [&](const std::string& folder, const std::string& quota) {
    write(folder + "/cpu.cfs_quota_us", quota);
    write(folder + "/cpu.cfs_period_us", "100000");
  };
  limit("/mnt", "100000");
  limit("/sys/fs/cgroup/cpu,cpuacct", "-1");
  EXPECT_EQ(cpus(), std::nullopt);
  limit("/sys/fs/cgroup/cpu,cpuacct/job", "150000");
  EXPECT_EQ(cpus(), 2);
  write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8589934592");
  EXPECT_EQ(bytes(), 8589934592);
}

TEST_F(Cgroup, ANamespaceHidesTheGroupsName) {
  mount("/docker/1", "/sys/fs/cgroup", "cgroup2 cgroup2 rw");
  join("0::/");
  write("/sys/fs/cgroup/cpu.max", "200000 100000");
  EXPECT_EQ(cpus(), 2);
}

}  // namespace
}  // namespace foothill::test
