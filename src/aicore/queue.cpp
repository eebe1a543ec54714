#include "aicore/queue.h"

#include <algorithm>

#include "support/integers.h"

namespace foothill::aicore {
namespace {

constexpr std::int64_t kMaxBuffers = 64;

}  // namespace

Tensor reserve_scratch(Core& core, Position position, std::int64_t size) {
  core.issue("init_buffer");
  core.require_range("len", size, 1, UINT32_MAX);
  return core.reserve(position.space, size);
}

Queue::Queue(Core& core, Position from, Position to, std::int64_t depth, std::int64_t count,
             std::int64_t size)
    : producer_(from.space == Space::kGlobal ? Pipe::kMte2 : from.producer),
      consumer_(to.space == Space::kGlobal ? Pipe::kMte3 : to.consumer),
      depth_(depth) {
  core.issue("init_buffer");
  core.require_range("the queue's depth", depth, 1, kMaxBuffers);
  core.require_range("num", count, 1, kMaxBuffers);
  core.require_range("len", size, 1, UINT32_MAX);
  size_ = round_up(size, kBlockBytes);
  storage_ = core.reserve(to.space == Space::kGlobal ? from.space : to.space, count * size_);
  for (std::int64_t i = 0; i < count; ++i) {
    all_.push_back(std::make_shared<Buffer>());
    all_.back()->address = storage_.address + i * size_;
    core.watch(all_.back());
  }
  idle_ = all_;
}

Tensor Queue::take(Core& core, Buffers& from, Pipe waiter, Element type) {
  core.require_reach("the queue's buffer", storage_, {});
  const std::shared_ptr<Buffer> buffer = from.front();
  from.erase(from.begin());
  buffer->state = Buffer::State::kHeld;
  buffer->last_change = core.instruction();
  core.timeline().wait(waiter, buffer->signal);
  const std::int64_t address = buffer->address;
  return {storage_.memory, type, address, address, address + size_, buffer, buffer->lease};
}

Tensor Queue::allocate(Core& core, Element type) {
  core.issue("alloc_tensor");
  if (idle_.empty()) {
    core.abort(Fault::kDeadlock,
               {"waits for a free buffer, but the queue has ", std::ssize(all_),
                " and none has been freed since ", all_.front()->last_change.described()});
  }
  Tensor tensor = take(core, idle_, producer_, type);
  tensor.memory->shadow.visit(tensor.begin, tensor.end,
                              [](auto, auto, History& history) { history.defined = false; });
  return tensor;
}

Tensor Queue::dequeue(Core& core, Element type) {
  core.issue("de_que");
  if (queued_.empty()) core.abort(Fault::kDeadlock, {"waits for a tensor, but the queue is empty"});
  return take(core, queued_, consumer_, type);
}

bool Queue::is_held(Core& core, const Tensor& tensor) const {
  core.require_reach("tensor", tensor, {});
  const Buffer* buffer = tensor.buffer.get();
  if (std::find(all_.begin(), all_.end(), tensor.buffer) == all_.end()) {
    core.report(Fault::kQueueMisuse, {"is given a tensor that this queue did not allocate"});
  } else if (buffer->lease != tensor.lease) {
    core.report(Fault::kQueueMisuse, {"is given a tensor after ", buffer->last_free.described()});
  } else if (buffer->state == Buffer::State::kQueued) {
    core.report(Fault::kQueueMisuse,
                {"is given a tensor between ", buffer->last_change.described(), " and its de_que"});
  } else {
    return true;
  }
  return false;
}

void Queue::enqueue(Core& core, const Tensor& tensor) {
  core.issue("en_que");
  if (!is_held(core, tensor)) return;
  if (queued() >= depth_) {
    core.report(Fault::kQueueMisuse, {"overfills a queue of depth ", depth_, ", last filled by ",
                                      queued_.back()->last_change.described()});
  }
  Buffer& buffer = *tensor.buffer;
  buffer.state = Buffer::State::kQueued;
  buffer.last_change = core.instruction();
  buffer.signal = core.timeline().signal(producer_);
  queued_.push_back(tensor.buffer);
}

void Queue::release(Core& core, const Tensor& tensor) {
  core.issue("free_tensor");
  if (!is_held(core, tensor)) return;
  Buffer& buffer = *tensor.buffer;
  buffer.state = Buffer::State::kFree;
  buffer.last_change = buffer.last_free = core.instruction();
  buffer.signal = core.timeline().signal(consumer_);
  ++buffer.lease;
  idle_.push_back(tensor.buffer);
}

}  // namespace foothill::aicore
