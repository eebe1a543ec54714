// Moves a batch of sequences on to the tokens that were just sampled.

#include <span>

#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu::advance_step_ops {
namespace {

/// Copies of the arguments, which are written back only once all is checked.
struct Batch {
  std::int64_t slot(std::int64_t row, std::int64_t position) const {
    call.require(position >= 0 && position / block_size < columns,
                 "block_tables must have a column for position ", position, ", but got ", columns);
    return blocks[row * columns + position / block_size] * block_size + position % block_size;
  }

  const Call& call;
  std::int64_t columns, block_size;
  Integers tokens = call.integers("input_tokens");
  Integers positions = call.integers("input_positions", -kMaxInt32, kMaxInt32);
  Integers lengths = call.integers("seq_lens", 0, kMaxInt32);
  Integers slots = call.integers("slot_mapping");
  Integers sampled = call.integers("sampled_token_ids");
  Integers blocks = call.integers("block_tables", -1, kMaxInt32);
};

void advance_by_one(Batch& batch) {
  const std::int64_t queries = std::ssize(batch.sampled);
  for (std::int64_t i = 0; i < queries; ++i) {
    batch.tokens[i] = batch.sampled[i];
    batch.positions[i] = batch.lengths[i]++;
    batch.slots[i] = batch.slot(0, batch.positions[i]) + i * batch.columns * batch.block_size;
    if (const std::int64_t own = batch.slot(i, batch.positions[i]); own != batch.slots[i]) {
      report_argument(batch.call,
                      c10::str("the chip reads only the first row of block_tables, so query ", i,
                               " gets slot ", batch.slots[i], " where its own row gives ", own),
                      "Compute slot_mapping yourself, or number the blocks row by row.");
    }
  }
  for (std::int64_t i = queries; i < std::ssize(batch.tokens); ++i) {
    if ((i - queries) % current_chip().vector_cores == 0) {
      batch.tokens[i] = batch.positions[i] = 0;
      batch.slots[i] = kNoSlot;
    } else if (batch.slots[i] != kNoSlot) {
      report_argument(batch.call,
                      c10::str("the chip does not clear padding row ", i, ", which keeps slot ",
                               batch.slots[i]),
                      "Set slot_mapping to -1 in the padding rows.");
    }
  }
}

void advance_speculatively(const Call& call, Batch& batch, std::int64_t width) {
  const Integers guesses = call.integers("spec_token");
  const Integers accepted = call.integers("accepted_num", 0, kMaxInt32);
  for (std::int64_t row = 0; row < std::ssize(accepted); ++row) {
    const auto sampled = std::span(batch.sampled).subspan(row * width, width);
    const auto end = std::ranges::find(sampled, -1);
    call.require(end != sampled.begin(),
                 "each row of sampled_token_ids must start with a token, but got -1 in row ", row);
    for (std::int64_t j = 0, i = row * width; j < width; ++j, ++i) {
      batch.tokens[i] = j == 0 ? end[-1] : guesses[row * (width - 1) + j - 1];
      batch.positions[i] += accepted[row] + 1;
      batch.lengths[i] = batch.positions[i] + 1;
      batch.slots[i] = batch.slot(row, batch.positions[i]);
    }
  }
}

Results advance_step_flashattn(const Call& call) {
  const bool speculates = call.given_together("spec_token", "accepted_num");
  const std::int64_t sequences = call.integer("num_seqs", 1, kMaxInt32);
  const std::int64_t queries = speculates ? call.integer("num_queries", sequences, sequences)
                                          : call.integer("num_queries", 1, sequences - 1);
  const c10::SymInt width =
      speculates ? call.tensor("spec_token", {at::kLong}, 2).sym_size(1) + 1 : 1;
  call.shaped("spec_token", {}, {{sequences, width - 1}});
  call.shaped("accepted_num", {at::kLong}, {{sequences}});
  call.shaped("sampled_token_ids", {at::kLong}, {{queries, width}});
  const Tensor table = call.tensor("block_tables", {at::kLong}, 2);
  call.check_shape("block_tables", table, {{sequences, table.sym_size(1)}});
  const std::int64_t block_size = call.integer("block_size", 1, kMaxInt32);
  for (const char* name : {"input_tokens", "input_positions", "seq_lens", "slot_mapping"}) {
    call.shaped(name, {at::kLong}, {{width * sequences}});
  }
  if (!call.has_values()) return {};

  Batch batch{call, table.size(1), block_size};
  speculates ? advance_speculatively(call, batch, width.expect_int()) : advance_by_one(batch);
  for (const auto& [name, values] : {std::pair{"input_tokens", &batch.tokens},
                                     {"input_positions", &batch.positions},
                                     {"seq_lens", &batch.lengths},
                                     {"slot_mapping", &batch.slots}}) {
    call.tensor(name).copy_(tensor_of(*values, call.tensor(name)));
  }
  return {};
}

const Operators kOperators{
    {.schema = "npu_advance_step_flashattn(Tensor(a!) input_tokens, Tensor sampled_token_ids, "
               "Tensor(b!) input_positions, Tensor(c!) seq_lens, Tensor(d!) slot_mapping, "
               "Tensor block_tables, int num_seqs, int num_queries, int block_size, *, "
               "Tensor? spec_token=None, Tensor? accepted_num=None) -> ()",
     .run = advance_step_flashattn,
     .notes =
         "Without `spec_token` it differs from vLLM's function, by upstream's document and a test "
         "that upstream skips. Query `i` takes its block from the first row of `block_tables`, "
         "plus `i` times the row's length. Only every n-th padding row is cleared, for n vector "
         "cores. Either is a hazard where it changes a slot."},
};

}  // namespace
}  // namespace foothill::npu::advance_step_ops
