#include "torch/device/guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <utility>

#include "chip/machine.h"
#include "torch/device/capture.h"
#include "torch/device/jobs.h"
#include "torch/device/runtime.h"
#include "torch/device/streams.h"

namespace foothill::npu {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  Clock::time_point time;
  StreamMark mark;
};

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

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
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
    set_current_stream(stream);
    return previous;
  }
  // A program that is told that work has finished may rely on it.
  bool queryStream(const c10::Stream& stream) const override {
    synchronize_stream(stream);
    return true;
  }
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override { return is_capturing(); }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.hash());  // NOLINT(performance-no-int-to-ptr)
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    refuse_if_capturing("synchronize");
    synchronize_stream(stream);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    refuse_if_capturing("synchronize");
    synchronize_device(index);
    wait_for_communication();  // On a chip, that runs on streams of its own.
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    Event recorded{Clock::now(), StreamMark(stream)};
    if (*event == nullptr) {
      *event = new Event(std::move(recorded));
    } else {
      as_event(*event) = std::move(recorded);
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) as_event(event).mark.block(stream);
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) as_event(event).mark.synchronize();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    synchronizeEvent(end);
    const auto elapsed = as_event(end).time - as_event(start).time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }

  int count_ = device_count();
};

}  // namespace

void install_guard() {
  // PyTorch's registry outlives every static, so what it is given is never destroyed.
  static const c10::impl::DeviceGuardImplRegistrar registrar(kNpu, new Guard);
}

}  // namespace foothill::npu
