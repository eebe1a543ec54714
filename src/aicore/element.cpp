#include "aicore/element.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "aicore/text.h"
#include "kernels/table.h"

namespace foothill::aicore {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<std::string_view, 11> kNames{"int8",    "uint8",    "int16",  "uint16",
                                                  "int32",   "uint32",   "int64",  "uint64",
                                                  "float16", "bfloat16", "float32"};
constexpr std::array<std::int64_t, kNames.size()> kSizes{1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4};

void convert(const void* in, DType from, void* out, DType to, std::int64_t count) {
  if (count > 0) kernel_table(default_isa()).convert(in, from, out, to, count);
}

}  // namespace

std::string_view name(Element type) { return kNames.at(static_cast<std::size_t>(type)); }

Element element_named(std::string_view word) {
  return static_cast<Element>(index_of("dtype", word, kNames));
}

std::int64_t size_of(Element type) { return kSizes.at(static_cast<std::size_t>(type)); }

DType kernel_dtype(Element type) {
  switch (type) {
    case Element::kInt8:
      return DType::kInt8;
    case Element::kInt32:
      return DType::kInt32;
    case Element::kFloat16:
      return DType::kFloat16;
    case Element::kBFloat16:
      return DType::kBFloat16;
    case Element::kFloat32:
      return DType::kFloat32;
    default:
      refuse("kernel_dtype", {"no kernel reads ", name(type)});
  }
}

std::string ElementSet::listed() const {
  std::string list;
  for (unsigned rest = bits_; rest != 0; rest &= rest - 1) {
    if (!list.empty()) list += std::has_single_bit(rest) ? " or " : ", ";
    list += kNames.at(std::countr_zero(rest));
  }
  return list;
}

Floats to_floats(const Bytes& bytes, Element type) {
  Floats values(bytes.size() / size_of(type));
  convert(bytes.data(), kernel_dtype(type), values.data(), DType::kFloat32, std::ssize(values));
  return values;
}

Bytes from_floats(const Floats& values, Element type) {
  Bytes bytes(values.size() * size_of(type));
  convert(values.data(), DType::kFloat32, bytes.data(), kernel_dtype(type), std::ssize(values));
  return bytes;
}

Integers to_integers(const Bytes& bytes, Element type) {
  const std::int64_t size = size_of(type);
  const std::int64_t spare_bits = is_unsigned(type) ? 0 : 64 - 8 * size;
  Integers values(bytes.size() / size);
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&values[i], &bytes[i * size], size);
    values[i] = values[i] << spare_bits >> spare_bits;
  }
  return values;
}

Bytes from_integers(const Integers& values, Element type) {
  const std::int64_t size = size_of(type);
  Bytes bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * size], &values[i], size);
  return bytes;
}

std::int64_t saturate(long double value, Element type) {
  if (std::isnan(value)) return 0;
  const std::uint64_t highest = ~0ULL >> (64 - 8 * size_of(type) + (is_unsigned(type) ? 0 : 1));
  const std::int64_t lowest = is_unsigned(type) ? 0 : static_cast<std::int64_t>(~highest);
  if (value >= highest) return static_cast<std::int64_t>(highest);
  if (value <= lowest) return lowest;
  return value < 0 ? static_cast<std::int64_t>(value)
                   : static_cast<std::int64_t>(static_cast<std::uint64_t>(value));
}

Bytes encode(Scalar value, Element type, std::int64_t count) {
  return std::visit(
      [&]<class Number>(Number number) {
        if (is_float(type)) return from_floats(Floats(count, static_cast<float>(number)), type);
        const std::int64_t integer =
            std::is_integral_v<Number> ? static_cast<std::int64_t>(number) : saturate(number, type);
        return from_integers(Integers(count, integer), type);
      },
      value);
}

std::vector<Scalar> decode(const Bytes& bytes, Element type) {
  if (!is_float(type)) {
    const Integers values = to_integers(bytes, type);
    return {values.begin(), values.end()};
  }
  const Floats values = to_floats(bytes, type);
  return {values.begin(), values.end()};
}

}  // namespace foothill::aicore
