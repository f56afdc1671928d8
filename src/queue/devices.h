#pragma once

#include "queue/queue.h"

// The GPUs of this process. Vulkan starts at the first question about them, and a GPU is opened at its first
// use.
namespace anygpu::queue {

constexpr int kMaxDevices = 16;

// Zero if Vulkan is missing.
int device_count() noexcept;
// These throw, saying why, if there is no such device.
const vulkan::Adapter& adapter(int index);
Queue& open(int index);

// These start nothing.
Queue* if_open(int index) noexcept;
std::vector<Queue*> open_queues();
// Waits for all work, before the process exits. It raises no error, since nobody is left to handle one.
void drain() noexcept;
// Whether this process was forked from one that had opened a GPU. It must then leave all queues alone.
bool in_bad_fork() noexcept;

}  // namespace anygpu::queue
