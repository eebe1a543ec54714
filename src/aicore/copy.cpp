#include "aicore/copy.h"

#include "support/integers.h"

namespace foothill::aicore {
namespace {

constexpr std::int64_t kMaxBursts = 4095;
constexpr std::int64_t kMaxPaddedLength = 2097151;

std::optional<Pipe> route(Space to, Space from) {
  using enum Space;
  if (from == kGlobal && (to == kUnified || to == kL1)) return Pipe::kMte2;
  if (from == kUnified && to == kUnified) return Pipe::kV;
  if (from == kUnified && (to == kGlobal || to == kL1)) return Pipe::kMte3;
  if (from == kL1 && to == kGlobal) return Pipe::kMte3;
  return std::nullopt;
}

void issue_copy(Core& core, const char* instruction, const Tensor& dst, const Tensor& src) {
  const auto pipe = route(dst.memory->space, src.memory->space);
  core.issue(instruction, pipe);
  if (!pipe) {
    core.refuse({"no pipe copies from ", name(src.memory->space), " to ", name(dst.memory->space)});
  }
  core.require_type("src", src, {dst.type});
  core.check_alignment("dst", dst);
  core.check_alignment("src", src);
}

Footprint rows(std::int64_t offset, std::int64_t count, std::int64_t size, std::int64_t pitch) {
  Footprint footprint;
  footprint.add_rows(offset, count, size, pitch);
  return footprint;
}

void transfer(Core& core, const Tensor& dst, const Footprint& to, const Tensor& src,
              const Footprint& from) {
  core.require_reach("dst", dst, to);
  core.write("dst", dst, to, core.read("src", src, from), core.atomic_for(dst));
}

Footprint one_element(Core& core, const Tensor& tensor, std::int64_t index) {
  if (!tensor.is_global() && tensor.memory->space != Space::kUnified) {
    core.refuse({"the tensor must be in global memory or the unified buffer, but is in ",
                 name(tensor.memory->space)});
  }
  core.require_range("index", index, -(std::int64_t{1} << 48), std::int64_t{1} << 48);
  return rows(index * size_of(tensor.type), 1, size_of(tensor.type), 0);
}

}  // namespace

void copy_elements(Core& core, const Tensor& dst, const Tensor& src, std::int64_t count) {
  issue_copy(core, "data_copy", dst, src);
  core.require_range("count", count, 0, UINT32_MAX);
  const std::int64_t size = count * size_of(dst.type);
  if (size % kBlockBytes != 0) {
    core.report(Fault::kMisaligned,
                {"is given ", size, " bytes, and moves only whole 32-byte blocks: the last ",
                 size % kBlockBytes, " stay behind. data_copy_pad moves any number"});
  }
  const Footprint blocks(round_down(size, kBlockBytes));
  transfer(core, dst, blocks, src, blocks);
}

void copy_bursts(Core& core, const Tensor& dst, const Tensor& src, const Bursts& bursts) {
  issue_copy(core, "data_copy", dst, src);
  core.require_range("block_count", bursts.count, 0, kMaxBursts);
  core.require_range("block_len", bursts.length, 0, UINT16_MAX);
  core.require_range("src_stride", bursts.source_gap, 0, UINT16_MAX);
  core.require_range("dst_stride", bursts.destination_gap, 0, UINT16_MAX);
  const std::int64_t size = bursts.length * kBlockBytes;
  transfer(core, dst, rows(0, bursts.count, size, size + bursts.destination_gap * kBlockBytes), src,
           rows(0, bursts.count, size, size + bursts.source_gap * kBlockBytes));
}

void copy_padded(Core& core, const Tensor& dst, const Tensor& src, const Bursts& bursts,
                 const std::optional<Padding>& padding) {
  issue_copy(core, "data_copy_pad", dst, src);
  if (dst.is_global() == src.is_global()) {
    core.refuse({"one of dst and src must be in global memory, but both are on the chip"});
  }
  const auto [count, length, source_gap, destination_gap] = bursts;
  const std::int64_t element = size_of(dst.type);
  core.require_range("block_count", count, 0, kMaxBursts);
  core.require_range("block_len", length, 0, kMaxPaddedLength);
  core.require_range("src_stride", source_gap, 0, UINT32_MAX);
  core.require_range("dst_stride", destination_gap, 0, UINT32_MAX);
  if (length % element != 0) {
    core.refuse(
        {"block_len must be a multiple of the element's ", element, " bytes, but got ", length});
  }
  if (dst.is_global()) {
    if (padding) core.refuse({"a copy to global memory takes no pad_params"});
    const std::int64_t pitch = round_up(length, kBlockBytes) + source_gap * kBlockBytes;
    return transfer(core, dst, rows(0, count, length, length + destination_gap), src,
                    rows(0, count, length, pitch));
  }

  const Padding sides = padding.value_or(Padding{});
  core.require_range("left_padding", sides.left, 0, kBlockBytes / element);
  core.require_range("right_padding", sides.right, 0, kBlockBytes / element);
  const std::int64_t left = sides.left * element;
  const std::int64_t filled = round_up(left + length + sides.right * element, kBlockBytes);
  const std::int64_t pitch = filled + destination_gap * kBlockBytes;
  const Footprint whole = rows(0, count, filled, pitch);
  core.require_reach("dst", dst, whole);
  // With no padding on either side, the rest of the last block is not given the value.
  if (sides.value && sides.left + sides.right > 0) {
    core.write("dst", dst, whole, encode(*sides.value, dst.type, whole.size() / element));
  } else {
    core.spoil("dst", dst, whole);
  }
  transfer(core, dst, rows(left, count, length, pitch), src,
           rows(0, count, length, length + source_gap));
}

Scalar get_value(Core& core, const Tensor& tensor, std::int64_t index) {
  core.issue("get_value", Pipe::kS);
  return decode(core.read("the tensor", tensor, one_element(core, tensor, index)), tensor.type)[0];
}

void set_value(Core& core, const Tensor& tensor, std::int64_t index, Scalar value) {
  core.issue("set_value", Pipe::kS);
  core.write("the tensor", tensor, one_element(core, tensor, index), encode(value, tensor.type));
}

}  // namespace foothill::aicore
