// PyTorch's distributed headers include all of ATen.
#undef TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <mutex>
#include <utility>
#include <vector>

#include "torch/distributed/transport.h"

namespace foothill::npu {
namespace {

/// Gloo gets tensors that own nothing, since its threads keep them for a while after the work ends.
std::vector<at::Tensor> unowned(const at::Tensor& tensor, bool is_written) {
  // A mutable pointer would cost a weight that is only sent its packed copy.
  void* data = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return {at::from_blob(data, {tensor.numel()}, tensor.options())};
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  int rank() const override { return gloo_->getRank(); }
  int size() const override { return gloo_->getSize(); }

  Wait start_send(const at::Tensor& bytes, int to, Channel channel) override {
    auto tensors = unowned(bytes, /*is_written=*/false);
    return Transfer{bytes, gloo_->send(tensors, to, static_cast<int>(channel))};
  }
  Wait start_receive(const at::Tensor& bytes, int from, Channel channel) override {
    auto tensors = unowned(bytes, /*is_written=*/true);
    return Transfer{bytes, gloo_->recv(tensors, from, static_cast<int>(channel))};
  }
  void leave(Wait wait) override {
    const std::scoped_lock lock(mutex_);
    left_.push_back(std::move(wait));
  }

  void broadcast(const at::Tensor& bytes, int root, Timeout timeout) override {
    auto tensors = unowned(bytes, /*is_written=*/rank() != root);
    gloo_->broadcast(tensors, {.rootRank = root, .timeout = timeout})->wait();
  }
  void all_reduce(const at::Tensor& values, c10d::ReduceOp::RedOpType op,
                  Timeout timeout) override {
    auto tensors = unowned(values, /*is_written=*/true);
    gloo_->allreduce(tensors, {.reduceOp = op, .timeout = timeout})->wait();
  }

  /// Gloo has no call for it, but closes them all when a wait times out.
  void disconnect() override {
    const at::Tensor byte = at::empty({1}, at::kByte);
    for (int peer = 0; peer < size(); ++peer) {
      try {
        if (peer != rank()) start_receive(byte, peer, Channel::kUnused)(Timeout(1));
      } catch (const std::exception&) {
        continue;  // That connection was closed already, or now all are.
      }
    }
  }

 private:
  struct Transfer {
    at::Tensor bytes;
    /// Destroyed first, which waits until Gloo has let go of the bytes.
    c10::intrusive_ptr<c10d::Work> work;

    void operator()(Timeout timeout) const {
      work->wait(timeout == c10d::kUnsetTimeout ? kNoTimeout : timeout);
    }
  };

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  std::vector<Wait> left_;
};

}  // namespace

std::shared_ptr<Transport> gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_shared<GlooTransport>(std::move(gloo));
}

}  // namespace foothill::npu
