#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

namespace foothill::npu {

/// Names the random numbers of one operator call. An npu generator's whole state is its seed and
/// the next offset, as upstream's is.
struct RandomStream {
  std::uint64_t seed;
  std::uint64_t offset;
};

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator make_generator(c10::DeviceIndex device);

/// Takes the next stream from `generator`, or else from the default generator of `device`.
RandomStream next_stream(const std::optional<at::Generator>& generator, c10::Device device);

/// While one lives, this thread's streams follow from `first`, and no generator moves.
class PresetStreams {
 public:
  explicit PresetStreams(RandomStream first);
  ~PresetStreams();
  PresetStreams(const PresetStreams&) = delete;
  PresetStreams& operator=(const PresetStreams&) = delete;
};

/// A hash of the stream, from which its numbers follow.
std::uint64_t key_of(RandomStream stream);

/// A CPU generator that yields the stream. No seed of PyTorch's own gives the same numbers.
at::Generator host_generator(RandomStream stream);

}  // namespace foothill::npu
