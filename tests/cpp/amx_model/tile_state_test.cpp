// What only the model can see: that the kernels do use the tiles, and leave them as they were.

#include <functional>

#include "amx_model/tile_unit.h"
#include "fixtures.h"
#include "foothill/matmul.h"
#include "kernels/attention/attention.h"

namespace foothill::test {
namespace {

using enum DType;

constexpr std::int64_t kSize = 128;

void expect_tiles_used_and_put_back(const std::function<void(const Context&)>& kernel) {
  constexpr TileConfiguration kReleased;
  constexpr TileConfiguration kOfAnotherLibrary{
      .palette = 1, .row_bytes = {8, 64}, .rows = {3, 16}};
  constexpr TileConfiguration kLikeOurs{.palette = 1,
                                        .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                        .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  TileUnit& unit = TileUnit::of_this_thread();
  for (const TileConfiguration& found : {kOfAnotherLibrary, kLikeOurs, kReleased}) {
    unit.ldtilecfg(found);
    const std::int64_t before = unit.products();
    kernel({Isa::kAmx});
    EXPECT_GT(unit.products(), before);
    EXPECT_TRUE(unit.sttilecfg() == found) << "with " << int{found.rows[0]} << " rows";
  }
}

TEST(TileState, ProductsPutItBack) {
  for (const DType dtype : {kInt8, kInt4, kBFloat16, kFloat16}) {
    SCOPED_TRACE(name(dtype));
    const Buffer operand = Buffer(dtype, 4 * kSize, 4 * kSize).fill(1);
    const Buffer out(kFloat32, kSize, 4 * kSize);
    expect_tiles_used_and_put_back([&](const Context& context) {
      matmul(operand.view().block(0, 0, kSize, 4 * kSize), operand.view(), out.view(), {}, context);
    });
  }
}

TEST(TileState, BothPassesOfAttentionPutItBack) {
  for (const DType dtype : {kBFloat16, kFloat16}) {
    SCOPED_TRACE(name(dtype));
    const Buffer in = Buffer(dtype, kSize, kSize).fill(1);
    const Buffer results(dtype, 4 * kSize, kSize);
    const Buffer statistics(kFloat32, 2, kSize);
    const Rows<const void> input{in.data(), 0, kSize};
    const auto result = [&](int i) {
      return Rows<void>{results.view().at(i * kSize, 0), 0, kSize};
    };
    const Sequence sequence{.queries = kSize,
                            .keys = kSize,
                            .query = input,
                            .key = input,
                            .value = input,
                            .out = result(0),
                            .max = {statistics.data<float>(), 0, 1},
                            .sum = {statistics.data<float>() + kSize, 0, 1}};
    const Attention attention{.sequences = 1,
                              .sequence = [&](std::int64_t) { return sequence; },
                              .heads = 1,
                              .key_heads = 1,
                              .key_width = kSize,
                              .value_width = kSize,
                              .dtype = dtype};
    const auto gradients = [&](std::int64_t) {
      return SequenceGradients{input, result(1), result(2), result(3)};
    };
    expect_tiles_used_and_put_back(
        [&](const Context& context) { attention_forward(attention, context); });
    expect_tiles_used_and_put_back(
        [&](const Context& context) { attention_backward(attention, gradients, context); });
  }
}

}  // namespace
}  // namespace foothill::test
