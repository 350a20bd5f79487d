// The entry point of a plug-in for Paddle's CustomDevice interface, with two devices named "mock".
// Everything on them is synchronous, so streams and events do nothing.
#include "collectives.h"
#include "kernels.h"
#include "memory.h"

namespace {

constexpr size_t DEVICES = 2;
int current_device = 0;

void add_devices(C_DeviceInterface& device) {
  device.set_device = [](C_Device chosen) {
    current_device = chosen->id;
    return C_SUCCESS;
  };
  device.get_device = [](C_Device current) {
    current->id = current_device;
    return C_SUCCESS;
  };
  device.get_device_count = [](size_t* count) {
    *count = DEVICES;
    return C_SUCCESS;
  };
  device.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < DEVICES; ++id) ids[id] = id;
    return C_SUCCESS;
  };
  // Paddle tells streams apart by their handles, and wants none to be null.
  device.create_stream = [](C_Device, C_Stream* stream) {
    *stream = (C_Stream)malloc(1);
    return C_SUCCESS;
  };
  device.create_event = [](C_Device, C_Event* event) {
    *event = (C_Event)&current_device;
    return C_SUCCESS;
  };
}

template <class... Callbacks>
void do_nothing_in(Callbacks&... callbacks) {
  ((callbacks = [](auto...) { return C_SUCCESS; }), ...);
}

}  // namespace

void InitPlugin(CustomRuntimeParams* plugin) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(plugin);
  plugin->device_type = (char*)"mock";
  plugin->sub_device_type = (char*)"host";
  C_DeviceInterface& device = *plugin->interface;
  memset(&device, 0, sizeof device);
  device.size = sizeof device;

  add_devices(device);
  mock::add_memory(device);
  mock::add_collectives(device);
  mock::add_kernels();
  do_nothing_in(device.initialize, device.finalize, device.init_device, device.deinit_device);
  do_nothing_in(device.query_stream, device.destroy_stream, device.stream_wait_event);
  do_nothing_in(device.record_event, device.query_event, device.destroy_event);
  do_nothing_in(device.synchronize_device, device.synchronize_stream, device.synchronize_event);
  do_nothing_in(device.xccl_group_start, device.xccl_group_end);
  do_nothing_in(device.xccl_get_comm_name, device.xccl_destroy_comm);
}
