#include "aicore/sweep.h"

#include "support/integers.h"

namespace foothill::aicore {

void check_vector_operand(Core& core, const char* argument, const Tensor& tensor,
                          std::int64_t alignment) {
  if (tensor.memory->space != Space::kUnified) {
    core.refuse(
        {argument, " must be in the unified buffer, but is in ", name(tensor.memory->space)});
  }
  core.check_alignment(argument, tensor, alignment);
}

Sweep::Sweep(Core& core, const Extent& extent, std::int64_t widest_bytes)
    : core_(core),
      counted_(!extent.repeats),
      width_(kRepeatBytes / widest_bytes),
      steps_(extent.repeats.value_or(1)) {
  // More than any on-chip memory holds, even one that was let overflow.
  constexpr std::int64_t kMaxCount = std::int64_t{1} << 24;
  core.require_range("repeat_times", steps_, 0, kMaxRepeats);
  if (!extent.mask) {
    core.require_range(counted_ ? "count" : "mask", extent.count, 0, counted_ ? kMaxCount : width_);
    lanes_.add(0, extent.count);
  } else {
    for (std::int64_t lane = 0; lane < 128; ++lane) {
      if (((*extent.mask)[lane / 64] >> lane % 64 & 1) != 0) lanes_.add(lane, 1);
    }
    if (lanes_.end() > width_) {
      core.refuse({"mask must keep to the ", width_, " lanes of a repeat, but has bit ",
                   lanes_.end() - 1, " set"});
    }
  }
  if (lanes_.size() == 0) steps_ = 0;
}

std::vector<std::int64_t> Sweep::listed_lanes() const {
  std::vector<std::int64_t> list;
  for (const Run& run : lanes_.runs()) {
    for (std::int64_t i = 0; i < run.size; ++i) list.push_back(run.offset + i);
  }
  return list;
}

Footprint Sweep::footprint(const char* argument, const Operand& operand, std::int64_t step) const {
  if (step == 0) {
    check_vector_operand(core_, argument, operand.tensor);
    core_.require_range("a block stride", operand.block_stride, 0, UINT16_MAX);
    core_.require_range("a repeat stride", operand.repeat_stride, 0, UINT16_MAX);
  }
  const std::int64_t size = size_of(operand.tensor.type);
  if (counted_) return Footprint(lanes_.size() * size);
  Footprint bytes;
  for (const Run& run : lanes_.runs()) {
    const std::int64_t end = (run.offset + run.size) * size;
    for (std::int64_t at = run.offset * size; at < end;) {
      const std::int64_t block =
          step * operand.repeat_stride + at / kBlockBytes * operand.block_stride;
      const std::int64_t length = smaller(end - at, kBlockBytes - at % kBlockBytes);
      bytes.add(block * kBlockBytes + at % kBlockBytes, length);
      at += length;
    }
  }
  return bytes;
}

Bytes Sweep::read(const char* argument, const Operand& operand, Element type,
                  std::int64_t step) const {
  if (operand.scalar) return encode(*operand.scalar, type, lanes_.size());
  core_.require_type(argument, operand.tensor, {type});
  return core_.read(argument, operand.tensor, footprint(argument, operand, step));
}

void Sweep::write(const Operand& dst, std::int64_t step, Bytes data) const {
  core_.write("dst", dst.tensor, footprint("dst", dst, step), std::move(data));
}

}  // namespace foothill::aicore
