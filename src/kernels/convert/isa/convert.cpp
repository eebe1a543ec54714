#include "kernels/simd/elements.h"
#include "kernels/table.h"

namespace foothill::FOOTHILL_TARGET {
namespace {

template <DType kFrom, DType kTo>
void convert_as(const void* in, void* out, std::int64_t length) {
  for_each_vector<kTo == DType::kFloat32 ? 4 : 1>(length, [=](std::int64_t i, auto count) {
    store_floats<kTo>(out, i, count, load_floats<kFrom>(in, i, count));
  });
}

void convert(const void* in, DType from, void* out, DType to, std::int64_t count) {
  if (from == DType::kFloat32) {
    with_type(to, [&]<DType kTo> { convert_as<DType::kFloat32, kTo>(in, out, count); });
  } else if (to == DType::kFloat32) {
    with_type(from, [&]<DType kFrom> { convert_as<kFrom, DType::kFloat32>(in, out, count); });
  } else {
    constexpr std::int64_t kChunk = 1024;
    alignas(kVectorBytes) float wide[kChunk];
    for (std::int64_t i = 0; i < count; i += kChunk) {
      const std::int64_t length = count - i < kChunk ? count - i : kChunk;
      convert(static_cast<const std::byte*>(in) + bytes(from, i), from, wide, DType::kFloat32,
              length);
      convert(wide, DType::kFloat32, static_cast<std::byte*>(out) + bytes(to, i), to, length);
    }
  }
}

}  // namespace

void install_convert(KernelTable& table) { table.convert = convert; }

}  // namespace foothill::FOOTHILL_TARGET
