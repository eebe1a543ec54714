// The inference operators. npu_prompt_flash_attention, npu_incre_flash_attention and
// npu_fused_infer_attention_score_v2 are npu_fused_infer_attention_score under other names.

#include "torch/ops/attention/inference_call.h"
#include "torch/ops/attention/problem.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"

namespace foothill::npu::attention::inference {
namespace {

/// How many of kLayouts the older operators take.
constexpr std::size_t kIncreLayouts = 3;
constexpr std::size_t kPromptLayouts = 6;

std::int64_t checked_mode(const Call& check, std::int64_t mode) {
  check.require(mode >= 0 && mode <= kBandFromEnd, "sparse_mode must be 0 to 4, but got ", mode);
  return mode;
}

Results fused_infer(const Arguments& arguments) {
  const Operands in(arguments, kLayouts.size());
  return infer(in, arguments, checked_mode(in.check, arguments["sparse_mode"].integer()));
}

Results fused_infer_v2(const Arguments& arguments) {
  if (arguments["sparse_mode"].integer() != kTree) return fused_infer(arguments);
  return infer(Operands(arguments, kLayouts.size()), arguments, kTree);
}

Results infer_output(const Arguments& arguments) {
  return Operands(arguments, kLayouts.size()).new_results();
}

/// The two older operators, which return one tensor in the shape of the query.
Results infer_as_before(const Operands& in, const Arguments& arguments, std::int64_t mode) {
  TORCH_CHECK(!is_chip(Generation::k950), "Interface ", in.check.op(),
              " is no longer supported on Ascend950.");
  in.check.require(in.packed() || in.values.width == in.queries.width, "the heads of ",
                   "query and value must have one width, but got ", in.queries.width, " and ",
                   in.values.width);
  return {infer(in, arguments, mode).front()};
}

Results prompt(const Arguments& arguments) {
  const Operands in(arguments, kPromptLayouts);
  // Modes 10 to 14 are 0 to 4 in high precision.
  const std::int64_t mode = arguments["sparse_mode"].integer();
  return infer_as_before(in, arguments,
                         checked_mode(in.check, mode >= 10 && mode <= 14 ? mode - 10 : mode));
}

Results incre(const Arguments& arguments) {
  const Operands in(arguments, kIncreLayouts);
  in.check.require(in.queries.tokens == 1, "query must have one token, but got ",
                   in.queries.tokens);
  return infer_as_before(in, arguments, kMaskInBand);
}

constexpr const char* kFusedArguments =
    "(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, "
    "Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, "
    "SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, "
    "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
    "Tensor? quant_offset2=None, Tensor? antiquant_scale=None, "
    "Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, "
    "Tensor? value_antiquant_offset=None, Tensor? block_table=None, "
    "Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, "
    "float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, "
    "str input_layout=\"BSH\", int num_key_value_heads=0, int sparse_mode=0, "
    "int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, "
    "int value_antiquant_mode=0, bool softmax_lse_flag=False";

constexpr const char* kFusedV2Arguments =
    "(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, "
    "Tensor? block_table=None, Tensor? dequant_scale_query=None, "
    "Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, "
    "Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None, "
    "Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, "
    "Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, "
    "int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, "
    "int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout=\"BSH\", "
    "int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, "
    "int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, "
    "int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, "
    "int? query_rope_dtype=None, int? key_rope_dtype=None, "
    "int? key_shared_prefix_dtype=None, int? value_shared_prefix_dtype=None, "
    "int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None, "
    "int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, "
    "int? out_dtype=None";

template <Kernel kKernel>
void define_forms(torch::Library& m, const char* name, const char* arguments) {
  define(m, by_name<kKernel>(), {}, name, arguments, ") -> (Tensor, Tensor)");
  define(m, by_name<into_out<kKernel>>(), {}, name, ".out", arguments,
         ", Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor, Tensor)");
  define(m, by_name<empty_workspace>(), {}, "_", name, "_get_max_workspace", arguments,
         ") -> Tensor");
}

const Entries kEntries{
    {.name = "npu::npu_prompt_flash_attention",
     .lacks = "padding_mask, deq_scale1, quant_scale1, deq_scale2",
     .limits = "an int8 query"},
    {.name = "npu::npu_incre_flash_attention",
     .lacks = "padding_mask, dequant_scale1, quant_scale1, dequant_scale2",
     .limits = "an int8 query"},
    {.name = "npu::npu_fused_infer_attention_score",
     .lacks = "dequant_scale1, quant_scale1, dequant_scale2, key_rope_antiquant_scale",
     .limits = "an int8 query; key_antiquant_mode and value_antiquant_mode 6"},
    {.name = "npu::npu_fused_infer_attention_score_v2",
     .lacks = "dequant_scale_query, quant_scale_p, dequant_scale_key_rope, query_quant_mode, "
              "query_dtype, key_dtype, value_dtype, query_rope_dtype, key_rope_dtype, "
              "key_shared_prefix_dtype, value_shared_prefix_dtype, dequant_scale_query_dtype, "
              "dequant_scale_key_dtype, dequant_scale_value_dtype, dequant_scale_key_rope_dtype, "
              "out_dtype",
     .limits = "an int8 query; key_quant_mode and value_quant_mode 6"},
    {.name = "npu::_npu_fused_infer_attention_score_get_max_workspace", .tuned = false},
    {.name = "npu::_npu_fused_infer_attention_score_infer_output", .tuned = false},
    {.name = "npu::_npu_fused_infer_attention_score_v2_get_max_workspace", .tuned = false},
    {.name = "npu::_npu_fused_infer_attention_score_v2_infer_output", .tuned = false},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  define_forms<fused_infer>(m, "npu_fused_infer_attention_score", kFusedArguments);
  define_forms<fused_infer_v2>(m, "npu_fused_infer_attention_score_v2", kFusedV2Arguments);
  m.def(
      "_npu_fused_infer_attention_score_infer_output(Tensor query, Tensor value, *, "
      "str input_layout=\"BSH\", Tensor? quant_scale2=None, Tensor? block_table=None, "
      "int num_heads=1, int num_key_value_heads=0, bool softmax_lse_flag=False, "
      "Tensor? query_rope=None) -> (Tensor, Tensor)",
      by_name<infer_output>());
  m.def(
      "_npu_fused_infer_attention_score_v2_infer_output(Tensor query, Tensor value, *, "
      "int? query_dtype=None, int? value_dtype=None, str input_layout=\"BSH\", "
      "Tensor? quant_scale_out=None, Tensor? block_table=None, int num_query_heads=1, "
      "int num_key_value_heads=0, bool return_softmax_lse=False, Tensor? query_rope=None, "
      "int? out_dtype=None) -> (Tensor, Tensor)",
      by_name<infer_output>());
  m.def(
      "npu_prompt_flash_attention(Tensor query, Tensor key, Tensor value, *, "
      "Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, "
      "int[]? actual_seq_lengths=None, Tensor? deq_scale1=None, Tensor? quant_scale1=None, "
      "Tensor? deq_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
      "int num_heads=1, float scale_value=1.0, int pre_tokens=2147483647, int next_tokens=0, "
      "str input_layout=\"BSH\", int num_key_value_heads=0, int[]? actual_seq_lengths_kv=None, "
      "int sparse_mode=0) -> Tensor",
      by_name<prompt>());
  m.def(
      "npu_incre_flash_attention(Tensor query, Tensor key, Tensor value, *, "
      "Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? pse_shift=None, "
      "SymInt[]? actual_seq_lengths=None, Tensor? antiquant_scale=None, "
      "Tensor? antiquant_offset=None, Tensor? block_table=None, Tensor? dequant_scale1=None, "
      "Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
      "Tensor? quant_offset2=None, Tensor? kv_padding_size=None, int num_heads=1, "
      "float scale_value=1.0, str input_layout=\"BSH\", int num_key_value_heads=0, "
      "int block_size=0, int inner_precise=1) -> Tensor",
      by_name<incre>());
}

}  // namespace foothill::npu::attention::inference
