// npu_fusion_attention_v2 and its gradient: the first version, on heads that end in their rope.

#include <ATen/ops/cat.h>

#include "torch/ops/core/operator.h"

namespace foothill::npu::fusion_with_rope {
namespace {

/// Checks what only the second version has. Returns the query and the key, joined to their rope.
std::pair<Tensor, Tensor> joined_operands(const Call& call) {
  const bool adds_before_scaling = call.mode("pse_type", {0, 1, 2, 3}) == 1;
  call.implemented(adds_before_scaling || !call.given("pse"), "pse with a pse_type other than 1");
  call.require(call.given("query_rope") == call.given("key_rope"),
               "query_rope and key_rope must be given together, but got only one");
  const auto joined = [&](const char* name, const char* rope_name) {
    Tensor front = call.tensor(name);
    if (!call.given(rope_name)) return front;
    call.implemented(!call["input_layout"].toStringView().ends_with('H') &&
                         !call["input_layout"].toStringView().ends_with('h'),
                     rope_name, " in the layouts BSH and SBH");
    call.tensor(name, {}, 3, 4);
    c10::SymDimVector sizes(front.sym_sizes());
    sizes.back() = call.tensor("query_rope", {}, front.dim()).sym_size(-1);
    return at::cat({front, call.shaped(rope_name, {front.scalar_type()}, {sizes})}, -1);
  };
  return {joined("query", "query_rope"), joined("key", "key_rope")};
}

Results forward(const Call& call) {
  const auto [query, key] = joined_operands(call);
  return invoke("npu_fusion_attention", {query,
                                         key,
                                         call["value"],
                                         call["head_num"],
                                         call["input_layout"],
                                         call["pse"],
                                         call["padding_mask"],
                                         call["atten_mask"],
                                         call["scale"],
                                         call["keep_prob"],
                                         call["pre_tokens"],
                                         call["next_tokens"],
                                         call["inner_precise"],
                                         call["prefix"],
                                         call["actual_seq_qlen"],
                                         call["actual_seq_kvlen"],
                                         call["sparse_mode"],
                                         call["gen_mask_parallel"],
                                         call["sync"],
                                         call["softmax_layout"],
                                         call["sink"],
                                         call["dropout_mask"],
                                         call["seed"],
                                         call["offset"]});
}

Results backward(const Call& call) {
  const auto [query, key] = joined_operands(call);
  const auto same = [&](const char* name) { return std::pair{name, call[name]}; };
  const Results of_joined =
      invoke("npu_fusion_attention_grad",
             {query, key, call["value"], call["dy"], call["head_num"], call["input_layout"]},
             {same("pse"),
              same("atten_mask"),
              same("softmax_max"),
              same("softmax_sum"),
              same("softmax_in"),
              same("attention_in"),
              same("scale_value"),
              same("keep_prob"),
              {"pre_tockens", call["pre_tokens"]},
              {"next_tockens", call["next_tokens"]},
              same("inner_precise"),
              same("seed"),
              same("offset"),
              same("numels"),
              same("prefix"),
              same("actual_seq_qlen"),
              same("actual_seq_kvlen"),
              same("sparse_mode"),
              same("softmax_layout"),
              same("sink")});
  const Tensor none = call.empty({0}, query.scalar_type());
  Results results{of_joined[0], of_joined[1], of_joined[2], call.given("pse") ? of_joined[3] : none,
                  Tensor(),     Tensor(),     of_joined[4]};
  if (!call.given("query_rope")) return results;
  const c10::SymInt width = call.tensor("query").sym_size(-1);
  for (const int i : {0, 1}) {
    const Tensor& both = of_joined[i].toTensor();
    results[i] = both.slice_symint(-1, 0, width).clone(at::MemoryFormat::Contiguous);
    results[i + 4] = both.slice_symint(-1, width).clone(at::MemoryFormat::Contiguous);
  }
  return results;
}

constexpr const char* kLacks = "padding_mask, q_start_idx, kv_start_idx";
constexpr const char* kLimits = "pse with a pse_type other than 1, rope in the layouts BSH and SBH";

const Operators kFusion{
    {.schema = "npu_fusion_attention_v2(Tensor query, Tensor key, Tensor value, int head_num, str "
               "input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? "
               "atten_mask=None, Tensor? query_rope=None, Tensor? key_rope=None, float scale=1., "
               "float keep_prob=1., int pre_tokens=2147483647, int next_tokens=2147483647, int "
               "inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? "
               "actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool "
               "sync=False, int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None, str "
               "softmax_layout=\"\", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int "
               "offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
     .run = forward,
     .gradient = Autodiff{},
     .tuned = true,
     .seeded = true,
     .lacks = kLacks,
     .limits = kLimits},
    {.schema =
         "npu_fusion_attention_grad_v2(Tensor query, Tensor key, Tensor value, Tensor dy, int "
         "head_num, str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? "
         "atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? "
         "softmax_in=None, Tensor? attention_in=None, Tensor? query_rope=None, Tensor? "
         "key_rope=None, float scale_value=1., float keep_prob=1., int pre_tokens=2147483647, int "
         "next_tokens=2147483647, int inner_precise=0, int seed=0, int offset=0, int numels=0, "
         "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int "
         "sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, int pse_type=1, int[]? "
         "q_start_idx=None, int[]? kv_start_idx=None, str softmax_layout=\"\", Tensor? sink=None) "
         "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     .run = backward,
     .tuned = true,
     .lacks = kLacks,
     .limits = kLimits},
};

}  // namespace
}  // namespace foothill::npu::fusion_with_rope
