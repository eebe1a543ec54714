#pragma once

#include <c10/core/MemoryFormat.h>

#include <optional>

namespace foothill::npu {

inline bool is_channels_last(std::optional<c10::MemoryFormat> format) {
  return format == c10::MemoryFormat::ChannelsLast || format == c10::MemoryFormat::ChannelsLast3d;
}

/// Upstream's clone and empty_like take every format but Preserve for Contiguous.
inline std::optional<c10::MemoryFormat> without_channels_last(
    std::optional<c10::MemoryFormat> format) {
  return is_channels_last(format) ? c10::MemoryFormat::Contiguous : format;
}

}  // namespace foothill::npu
