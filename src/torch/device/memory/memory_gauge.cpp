#include "torch/device/memory/memory_gauge.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "chip/chip.h"
#include "chip/machine.h"
#include "support/hazards.h"

namespace foothill::npu {
namespace {

/// python/foothill/_hazards/journal.py reads this layout.
struct Gauges {
  std::array<char, 32> chip;
  std::array<char, 8> checks;
  std::int64_t process;
  std::int64_t capacity;
  std::array<std::int64_t, kMaxDevices> current;
  std::array<std::int64_t, kMaxDevices> peak;
};

Gauges unshared;
Gauges* gauges = &unshared;

/// A copy of `first` in a new file of `folder`, or null with errno set.
Gauges* map_new_file(const char* folder, const Gauges& first) {
  constexpr std::string_view kSuffix = ".memory";
  std::string path = std::string(folder).append("/XXXXXX").append(kSuffix);
  const int file = mkostemps(path.data(), kSuffix.size(), O_CLOEXEC);
  if (file < 0) return nullptr;
  // On a full disk a write fails, where a store to a hole would raise SIGBUS.
  void* mapping = write(file, &first, sizeof first) == sizeof first
                      ? mmap(nullptr, sizeof first, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
  close(file);
  return mapping == MAP_FAILED ? nullptr : static_cast<Gauges*>(mapping);
}

void share_with_the_launcher() {
  const char* folder = std::getenv("_FOOTHILL_JOURNAL");
  if (folder == nullptr) return;
  Gauges first{};
  current_chip().name.copy(first.chip.data(), first.chip.size());
  name(current_checks()).copy(first.checks.data(), first.checks.size());
  first.process = getpid();
  first.capacity = device_capacity();
  if (Gauges* shared = map_new_file(folder, first)) {
    gauges = shared;
    // A forked child frees the tensors that it inherits, but its parent still holds them.
    pthread_atfork(nullptr, nullptr, [] { gauges = &unshared; });
    return;
  }
  // The folder is gone if this process outlived the run.
  if (errno != ENOENT) std::perror("foothill: the report will lack this process's memory");
  unlink(std::string(folder).append(".intact").c_str());  // The seal of journal.py.
}

}  // namespace

void record_allocated(int device, std::int64_t bytes) {
  [[maybe_unused]] static const bool started = (share_with_the_launcher(), true);
  gauges->current[device] = bytes;
  gauges->peak[device] = std::max(gauges->peak[device], bytes);
}

std::int64_t lifetime_peak(int device) { return gauges->peak.at(device); }

}  // namespace foothill::npu
