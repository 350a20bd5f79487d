// The device's memory: host memory behind addresses that the host cannot dereference.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <atomic>
#include <cstring>
#include <map>

#include "paddle/phi/backends/device_ext.h"

// Read from Python, in __init__.py.
extern "C" {
std::atomic<int64_t> mock_reads, mock_read_bytes, mock_writes, mock_collectives;
}

namespace mock {

constexpr size_t CAPACITY = size_t{2} << 30;
constexpr size_t ALIGNMENT = 256;
constexpr uintptr_t TAG = uintptr_t{1} << 55;  // no address of a process has this bit

std::atomic<int64_t> allocated;

[[noreturn]] void die(const char* why) {
  fprintf(stderr, "mock device: %s\n", why);
  abort();
}

// Where the bytes behind a device pointer really lie.
char* untagged(const void* pointer) {
  if (!(uintptr_t(pointer) & TAG)) die("a host pointer was given as a device pointer");
  return (char*)(uintptr_t(pointer) & ~TAG);
}

C_Status allocate(C_Device, void** pointer, size_t size) {
  void* memory;
  if (posix_memalign(&memory, ALIGNMENT, size)) return C_FAILED;
  memset(memory, 0xff, size);  // NaNs, for whoever reads before writing
  allocated += size;
  *pointer = (void*)(uintptr_t(memory) | TAG);
  return C_SUCCESS;
}

C_Status deallocate(C_Device, void* pointer, size_t size) {
  free(untagged(pointer));
  allocated -= size;
  return C_SUCCESS;
}

// For a kernel that the device lacks, Paddle runs the CPU's on copies, which TransDataPlace makes.
// A GPU has the kernel, so those copies are not counted.
bool is_for_a_fallback() {
  thread_local std::map<void*, bool> known;  // dladdr is slow
  void* stack[9];
  for (int i = 0, depth = backtrace(stack, std::size(stack)); i < depth; ++i) {
    auto [entry, is_new] = known.try_emplace(stack[i]);
    if (Dl_info symbol; is_new && dladdr(stack[i], &symbol)) {
      entry->second = symbol.dli_sname && strstr(symbol.dli_sname, "TransDataPlace");
    }
    if (entry->second) return true;
  }
  return false;
}

// An uncounted copy to the device, for the plug-in's own results.
C_Status store(void* to, const void* from, size_t size) {
  if (size) memmove(untagged(to), from, size);
  return C_SUCCESS;
}

C_Status copy_to_device(C_Device, void* to, const void* from, size_t size) {
  if (!is_for_a_fallback()) ++mock_writes;
  return store(to, from, size);
}

C_Status copy_to_host(C_Device, void* to, const void* from, size_t size) {
  if (!is_for_a_fallback()) {
    ++mock_reads;
    mock_read_bytes += size;
  }
  if (size) memmove(to, untagged(from), size);
  return C_SUCCESS;
}

C_Status copy_on_device(C_Device, void* to, const void* from, size_t size) {
  return size ? store(to, untagged(from), size) : C_SUCCESS;
}

void add_memory(C_DeviceInterface& device) {
  device.device_memory_allocate = allocate;
  device.device_memory_deallocate = deallocate;
  device.memory_copy_h2d = copy_to_device;
  device.memory_copy_d2h = copy_to_host;
  device.memory_copy_d2d = copy_on_device;
  device.memory_copy_p2p = [](C_Device target, C_Device, void* to, const void* from, size_t size) {
    return copy_on_device(target, to, from, size);
  };
  device.device_memory_set = [](C_Device, void* pointer, unsigned char value, size_t size) {
    memset(untagged(pointer), value, size);
    return C_SUCCESS;
  };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = CAPACITY;
    *available = CAPACITY - allocated;
    return C_SUCCESS;
  };
  device.device_min_chunk_size = [](C_Device, size_t* size) {
    *size = ALIGNMENT;
    return C_SUCCESS;
  };
}

}  // namespace mock
