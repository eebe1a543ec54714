// Moving pixels between tensors and float32 buffers.

#include "kernels/convolution/isa/ragged_rows.h"
#include "kernels/simd/shuffle.h"
#include "kernels/table.h"
#include "support/integers.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

struct EvenLanes {
  static constexpr int source(int lane) { return 2 * lane; }
};

/// A kStep of 0 stands for any `step`. Lanes from `count` on are unspecified.
template <DType kType, int kStep>
FOOTHILL_INLINE Floats load_every(const Elements& source, std::int64_t index, std::int64_t step,
                                  std::int64_t count) {
  if constexpr (kStep == 1) {
    return load_from<kType>(source, index);
  } else if constexpr (kStep == 2) {
    if (kType != DType::kFloat32 && index <= source.size - 2 * kLanes) [[likely]] {
      const auto pairs = load<Words>(static_cast<const std::uint16_t*>(source.data) + index);
      return kType == DType::kFloat16 ? from_float16(narrow(pairs & 0xFFFF))
                                      : as<Floats>(pairs << 16);
    }
    return shuffle<float, EvenLanes>(load_from<kType>(source, index),
                                     load_from<kType>(source, index + kLanes));
  } else {
    using Bits = std::conditional_t<kType == DType::kFloat32, std::uint32_t, std::uint16_t>;
    const Bits* first = static_cast<const Bits*>(source.data) + index;
    const auto picked = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      if (count >= kLanes) return Vec<Bits, kLanes>{load<Bits>(first + kLane * step)...};
      return Vec<Bits, kLanes>{load<Bits>(first + smaller(kLane, count - 1) * step)...};
    }(std::make_integer_sequence<int, kLanes>{});
    return load_floats<kType>(&picked);
  }
}

template <DType kType, int kStep>
[[gnu::flatten]] void stage_as(const Elements source, std::int64_t start, std::int64_t step,
                               const ChannelRuns what, float* out) {
  // Channels are too far apart for the hardware's prefetchers.
  constexpr std::int64_t kChannelsAhead = 4;
  const std::int64_t ahead = kChannelsAhead * what.from_stride;
  for (std::int64_t c = 0; c < what.channels; ++c) {
    for (const Run run : what.runs) {
      std::int64_t index = start + c * what.from_stride + run.from;
      float* to = out + c * what.to_stride + run.to;
      std::int64_t left = run.count;
      for (; left > kLanes; left -= kLanes, index += kLanes * step, to += kLanes) {
        prefetch<2>(source.data, (index + ahead) * (bits(kType) / 8));
        store(to, load_every<kType, kStep>(source, index, step, kLanes));
      }
      const Floats last = load_every<kType, kStep>(source, index, step, left);
      store(to, lane_indices() < static_cast<int>(left) ? last : Floats{});
    }
  }
}

void stage(const Elements& source, std::int64_t start, std::int64_t step, const ChannelRuns& what,
           float* out) {
  with_float_type(source.dtype, [&]<DType kType> {
    with_constant<0, 1, 2>(step > 2 ? 0 : step, [&]<int kStep> {
      stage_as<kType, kStep>(source, start, step, what, out);
    });
  });
}

/// With so few vectors to a row, their places stay in registers.
template <int kCount>
void gather_few(const float* staged, std::span<const std::int64_t> offsets, const Run* vectors,
                float* out, std::int64_t stride) {
  Run places[kCount];
  FOOTHILL_UNROLL
  for (int v = 0; v < kCount; ++v) places[v] = vectors[v];
  for (const std::int64_t offset : offsets) {
    FOOTHILL_UNROLL
    for (const Run& place : places)
      store(out + place.to, load<Floats>(staged + offset + place.from));
    out += stride;
  }
}

void gather_rows(const float* staged, std::span<const std::int64_t> offsets,
                 std::span<const Run> vectors, float* out, std::int64_t stride) {
  if (vectors.size() <= 4) {
    return with_constant<1, 2, 3, 4>(static_cast<int>(vectors.size()), [&]<int kCount> {
      gather_few<kCount>(staged, offsets, vectors.data(), out, stride);
    });
  }
  for (const std::int64_t offset : offsets) {
    for (const Run& place : vectors)
      store(out + place.to, load<Floats>(staged + offset + place.from));
    out += stride;
  }
}

/// Elements `index` on of a run. A kPhases of 0 stands for any number.
template <int kPhases>
FOOTHILL_INLINE Floats load_phases(const float* sums, std::int64_t index, std::int64_t phases,
                                   std::int64_t stride) {
  if constexpr (kPhases == 1) {
    return load<Floats>(sums + index);
  } else if constexpr (kPhases == 2) {
    const float* even = sums + (index >> 1);
    return shuffle<float, InterleaveRule<kLanes>>(load<Floats>(even), load<Floats>(even + stride));
  } else {
    Floats x{};
    std::int64_t phase = index % phases;
    sums += index / phases;
    FOOTHILL_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      x[lane] = sums[phase * stride];
      if (++phase < phases) continue;
      phase = 0;
      ++sums;
    }
    return x;
  }
}

template <DType kType, int kPhases>
void emit_as(const float* sums, std::int64_t phases, std::int64_t phase_stride,
             const ChannelRuns what, const float* bias, void* out) {
  for (std::int64_t c = 0; c < what.channels; ++c) {
    const Floats shift = splat(bias[c]);
    for (const Run run : what.runs) {
      const float* from = sums + c * what.from_stride + run.from;
      const std::int64_t to = c * what.to_stride + run.to;
      for (std::int64_t i = 0; i < run.count; i += kLanes) {
        store_up_to<kType>(out, to + i, run.count - i,
                           load_phases<kPhases>(from, i, phases, phase_stride) + shift);
      }
    }
  }
}

void emit(const float* sums, std::int64_t phases, std::int64_t phase_stride,
          const ChannelRuns& what, const float* bias, DType dtype, void* out) {
  with_float_type(dtype, [&]<DType kType> {
    with_constant<0, 1, 2>(phases > 2 ? 0 : phases, [&]<int kPhases> {
      emit_as<kType, kPhases>(sums, phases, phase_stride, what, bias, out);
    });
  });
}

void add(const float* values, const ChannelRuns& given, float* sums) {
  const ChannelRuns what = given;
  for (const Run run : what.runs) {
    const std::int64_t whole = round_down(run.count - 1, kLanes);
    const Ints rest = lane_indices() < static_cast<int>(run.count - whole);
    for (std::int64_t c = 0; c < what.channels; ++c) {
      const float* from = values + c * what.from_stride + run.from;
      float* to = sums + c * what.to_stride + run.to;
      for (std::int64_t i = 0; i < whole; i += kLanes) {
        store(to + i, load<Floats>(to + i) + load<Floats>(from + i));
      }
      store(to + whole, load<Floats>(to + whole) + (rest ? load<Floats>(from + whole) : Floats{}));
    }
  }
}

float sum(DType dtype, const void* x, std::int64_t length) {
  Floats totals[4] = {};
  with_float_type(dtype, [&]<DType kType> {
    for_each_vector<4>(length, [&](std::int64_t i, auto count) {
      // The totals take turns, so that no addition waits for the one before.
      const Floats next = totals[0] + load_floats<kType>(x, i, count);
      totals[0] = totals[1];
      totals[1] = totals[2];
      totals[2] = totals[3];
      totals[3] = next;
    });
  });
  return reduce((totals[0] + totals[1]) + (totals[2] + totals[3]), kAdd);
}

}  // namespace

void install_window_steps(KernelTable& table) {
  table.convolution.window = {kLanes, stage, gather_rows, emit, add, sum};
}

}  // namespace foothill::FOOTHILL_TARGET
