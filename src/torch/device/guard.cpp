// Work runs at once on the calling thread. A stream is therefore only a name, and an event only
// the time at which it was recorded.

#include "torch/device/guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>
#include <utility>

#include "chip/machine.h"
#include "torch/device/capture.h"
#include "torch/device/runtime.h"
#include "torch/distributed/jobs.h"

namespace foothill::npu {
namespace {

using Clock = std::chrono::steady_clock;

thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};
std::atomic<c10::StreamId> streams_made = 0;

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(count_);
  }
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override { return {}; }

  c10::Device getDevice() const override { return {kNpu, current_device()}; }
  void setDevice(c10::Device device) const override { set_current_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    device = resolve(device);
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams[device.index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolve(device));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, resolve(device), ++streams_made);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override { return is_capturing(); }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.hash());  // NOLINT(performance-no-int-to-ptr)
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    resolve(stream.device());
    refuse_if_capturing("synchronize");
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    resolve(c10::Device(kNpu, index));
    refuse_if_capturing("synchronize");
    wait_for_communication();  // On a chip, that runs on streams of its own.
  }

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Clock::time_point;
    time_of(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override {}
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }

 private:
  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }

  int count_ = device_count();
};

}  // namespace

void install_guard() {
  // PyTorch's registry outlives every static, so what it is given is never destroyed.
  static const c10::impl::DeviceGuardImplRegistrar registrar(kNpu, new Guard);
}

}  // namespace foothill::npu
