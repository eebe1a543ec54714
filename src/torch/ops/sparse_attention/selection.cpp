#include "torch/ops/sparse_attention/selection.h"

#include <ATen/ops/cat.h>

#include "support/integers.h"
#include "torch/ops/core/integers.h"

namespace foothill::npu {

Integers chosen_tokens(const Call& call, const char* name, const at::Tensor& blocks,
                       std::int64_t block_size, std::int64_t tokens, std::int64_t visible) {
  const Integers listed = integers_of(blocks);
  call.check_range(name, listed, -1, ceil_div(tokens, block_size) - 1);
  Integers chosen;
  for (const std::int64_t block : listed) {
    if (block < 0) continue;
    const std::int64_t end = smaller((block + 1) * block_size, visible);
    for (std::int64_t token = block * block_size; token < end; ++token) chosen.push_back(token);
  }
  return chosen;
}

void Selection::reverse(const at::Tensor& out_gradient) {
  const auto sums = [](const at::Tensor& like, const at::Tensor& rope) {
    c10::DimVector sizes(like.sizes());
    sizes.back() += rope.defined() ? rope.size(-1) : 0;
    return like.new_zeros(sizes, at::kFloat);
  };
  gradients = {out_gradient, sums(query, query_rope), sums(key, key_rope), sums(value, {})};
}

void Selection::run(const Part& part) const {
  using attention::Grid;
  const std::int64_t keys = std::ssize(part.slots);
  if (keys == 0 || part.tokens.count == 0) return;
  const bool backward = gradients.out.defined();
  // The gradient of a key is a sum over parts, so its terms must not be rounded.
  const c10::ScalarType dtype = backward ? at::kFloat : query.scalar_type();
  const auto of_queries = [&](const at::Tensor& tensor) {
    return tensor[part.batch]
        .narrow(0, part.tokens.first, part.tokens.count)
        .narrow(1, part.heads.first, part.heads.count);
  };
  const auto of_keys = [&](const at::Tensor& pages) {
    return load_rows(pages.narrow(2, part.key_head, 1), part.slots);
  };
  const auto joined = [&](const auto& rows_of, const at::Tensor& front, const at::Tensor& rope) {
    return (rope.defined() ? at::cat({rows_of(front), rows_of(rope)}, 2) : rows_of(front))
        .to(dtype);
  };
  const at::Tensor q = joined(of_queries, query, query_rope);
  const at::Tensor k = joined(of_keys, key, key_rope);
  const at::Tensor v = joined(of_keys, value, {});

  attention::Problem problem({.heads = q.size(1), .width = q.size(2)}, {.width = v.size(2)}, dtype,
                             scale);
  problem.add_item({0, part.tokens.count}, {0, keys});
  problem.query = Grid(q, "TND");
  problem.key = Grid(k, "TND");
  problem.value = Grid(v, "TND");
  problem.out = Grid(of_queries(out).to(dtype), "TND");
  problem.max = Grid(of_queries(max), "TND");
  problem.sum = Grid(of_queries(sum), "TND");
  if (sinks.defined()) problem.attention.sinks = sinks.const_data_ptr<float>() + part.heads.first;
  if (!backward) return problem.forward();

  const at::Tensor dk = k.new_empty(k.sizes());
  const at::Tensor dv = v.new_empty(v.sizes());
  problem.backward({Grid(of_queries(gradients.out).to(dtype), "TND"),
                    Grid(of_queries(gradients.query), "TND"),
                    Grid(dk, "TND"),
                    Grid(dv, "TND"),
                    {}},
                   q);
  const at::Tensor slots = tensor_of(part.slots, q);
  gradients.key.flatten(0, 1).narrow(1, part.key_head, 1).index_add_(0, slots, dk);
  gradients.value.flatten(0, 1).narrow(1, part.key_head, 1).index_add_(0, slots, dv);
}

}  // namespace foothill::npu
