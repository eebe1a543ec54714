#include "torch/device/graph.h"

#include <ATen/core/GraphImplInterface.h>
#include <ATen/ops/tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <sstream>

#include "torch/device/capture.h"
#include "torch/device/hazards.h"
#include "torch/device/runtime.h"
#include "torch/device/step.h"
#include "torch/device/streams.h"

namespace foothill::npu {
namespace {

/// Of upstream's operators, only dense attention reads its lengths on the host. A user's own
/// operator does if it names them as those do.
bool takes_lengths(const Step& step) {
  const c10::FunctionSchema& schema = step.op.schema();
  const std::string& name = schema.name();
  if (name == "atb::_npu_paged_attention" || name.ends_with("::npu_multi_head_latent_attention")) {
    return true;
  }
  const bool is_dense_attention =
      schema.argumentIndexWithName("query") && schema.argumentIndexWithName("input_layout");
  return (is_dense_attention || !name.starts_with("npu::")) &&
         std::ranges::any_of(schema.arguments(), [](const c10::Argument& argument) {
           return argument.name().starts_with("actual_seq");
         });
}

}  // namespace

Graph::Graph() = default;

Graph::~Graph() {
  // An abandoned capture must not go on recording the program.
  if ((state_ == State::kCapturing || state_ == State::kUpdating) && is_capturing()) end_capture();
}

c10::MempoolId_t Graph::new_pool() {
  static std::atomic<c10::CaptureId_t> made = 0;
  return {0, ++made};
}

void Graph::capture_begin(c10::MempoolId_t pool) {
  TORCH_CHECK(state_ == State::kEmpty, "This NPUGraph instance already owns a captured graph. ",
              "To capture another, reset it or create a new instance");
  stream_ = current_stream();
  TORCH_CHECK(stream_->id() != 0, "NPU graphs must be captured on a non-default stream");
  begin_capture();
  pool_ = pool == c10::MempoolId_t{} ? new_pool() : pool;
  state_ = State::kCapturing;
}

void Graph::capture_end() {
  TORCH_CHECK(state_ == State::kCapturing && is_capturing(),
              "capture_end() called before capture_begin().");
  if (stream_ != current_stream()) {
    reset();
    TORCH_CHECK(false, "Capture must end on the same stream it began on.");
  }
  end_group();
  state_ = State::kReady;
  end_capture();
}

void Graph::replay() {
  require_ready("replay");
  const std::scoped_lock lock(replay_mutex_);
  const c10::DeviceGuard device(stream_->device());
  const OwnWork checked_at_capture("NPUGraph.replay");
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  for (const std::vector<Step>& group : groups_) {
    for (const Step& step : group) step.replay();
  }
}

void Graph::reset() {
  const std::scoped_lock lock(replay_mutex_);
  if ((state_ == State::kCapturing || state_ == State::kUpdating) && is_capturing()) end_capture();
  groups_.clear();
  state_ = State::kEmpty;
}

c10::MempoolId_t Graph::pool() const {
  require_ready("pool()");
  return pool_;
}

std::string Graph::describe() const {
  require_ready("debug_dump");
  std::ostringstream text;
  for (const std::vector<Step>& group : groups_) {
    for (const Step& step : group) {
      text << step.op.operator_name();
      for (const View& input : step.inputs) {
        text << ' ' << input.geometry.scalar_type() << input.geometry.sizes();
      }
      text << '\n';
    }
  }
  return text.str();
}

std::size_t Graph::end_group() {
  TORCH_CHECK(state_ == State::kCapturing && is_capturing(),
              "A task group can be marked only while its graph is being captured");
  groups_.push_back(take_steps());
  return groups_.size() - 1;
}

void Graph::update_begin(std::size_t group) {
  require_ready("graph_task_update_begin");
  TORCH_CHECK(group < groups_.size(), "graph_task_update_begin: the handle is of an older capture");
  begin_capture();
  updated_group_ = group;
  state_ = State::kUpdating;
}

void Graph::update_end() {
  TORCH_CHECK(state_ == State::kUpdating && is_capturing(),
              "graph_task_update_end called before graph_task_update_begin");
  std::vector<Step> steps = take_steps();
  state_ = State::kReady;
  end_capture();
  const std::scoped_lock lock(replay_mutex_);
  std::vector<Step>& group = groups_[updated_group_];
  TORCH_CHECK(std::ranges::equal(steps, group, {}, &Step::op, &Step::op),
              "graph_task_update_end: an update must call the operators of its task group, in the ",
              "same order. The group has ", group.size(), " and the update ", steps.size());
  group = std::move(steps);
}

void Graph::update_lengths(const std::vector<Lengths>& updates) {
  require_ready("update");
  const std::scoped_lock lock(replay_mutex_);
  std::vector<Step*> steps;
  for (std::vector<Step>& group : groups_) {
    for (Step& step : group) {
      if (takes_lengths(step)) steps.push_back(&step);
    }
  }
  TORCH_CHECK(updates.size() == 1 || updates.size() == steps.size(), "NPUGraph.update: there are ",
              steps.size(), " operators that need to be updated, but cpu_update_input has ",
              updates.size(), " entries");
  for (std::size_t i = 0; i < steps.size(); ++i) {
    // As upstream does, an operator passes over the names that are not its own.
    for (const auto& [name, lengths] : updates[updates.size() == 1 ? 0 : i]) {
      const auto index = steps[i]->op.schema().argumentIndexWithName(name);
      if (!index) continue;
      c10::IValue& argument = steps[i]->arguments[*index];
      if (name == "context_lens" && lengths && argument.isTensor() &&
          argument.toTensor().is_cpu()) {
        argument = at::tensor(*lengths, at::kLong);
        continue;
      }
      TORCH_CHECK(argument.isNone() || argument.isIntList(), "NPUGraph.update: ", name, " of ",
                  steps[i]->op.operator_name(), " is not a list of integers");
      argument = lengths;
    }
  }
}

void Graph::require_ready(const char* method) const {
  TORCH_CHECK(state_ == State::kReady, "Called NPUGraph::", method,
              " without a preceding successful capture.");
}

namespace {

/// The same graph, as torch.accelerator.Graph.
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  explicit AcceleratorGraph(const at::GraphImplArgs& /*arguments*/) {}

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    graph_.capture_begin(pool);
  }
  void capture_end() override { graph_.capture_end(); }
  void instantiate() override {}  // A graph can be replayed as soon as it is captured.
  void replay() override { graph_.replay(); }
  void reset() override { graph_.reset(); }
  c10::MempoolId_t pool() const override { return graph_.pool(); }
  void enable_debug_mode() override {}  // A graph can always be dumped.
  void debug_dump(const std::string& path) override {
    const std::string text = graph_.describe();
    TORCH_CHECK((std::ofstream(path) << text << std::flush), "debug_dump: cannot write ", path);
  }

 private:
  Graph graph_;
};

using at::GraphImplRegistry;
using at::RegistererGraphImplRegistry;
REGISTER_GRAPH_IMPL(NPU, AcceleratorGraph)

}  // namespace
}  // namespace foothill::npu
