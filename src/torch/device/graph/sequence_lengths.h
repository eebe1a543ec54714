// Attention operators take sequence lengths from the host, so a graph must be told of new ones.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torch/device/graph/node.h"

namespace foothill::npu {

/// New values for arguments, by name.
using Lengths = std::map<std::string, std::optional<std::vector<std::int64_t>>>;

/// Whether NPUGraph.update has an entry for the operator.
bool takes_lengths(const c10::FunctionSchema& schema);

/// Whether upstream's auto_dispatch_capture holds back the step until the update.
bool awaits_lengths(const Step& step);

/// As upstream does, passes over the names that are not the operator's.
void set_lengths(const c10::FunctionSchema& schema, std::vector<c10::IValue>& arguments,
                 const Lengths& lengths);

}  // namespace foothill::npu
