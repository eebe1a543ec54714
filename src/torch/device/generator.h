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

/// A CPU generator that yields the stream. At offset 0 it is PyTorch's own for that seed.
at::Generator host_generator(RandomStream stream);

}  // namespace foothill::npu
