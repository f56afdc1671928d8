#pragma once

#include "queue/queue.h"
#include "vulkan/adapter.h"

// The GPUs of this process. Vulkan starts at the first question about them, and opens one at its first use.
namespace anygpu::vulkan {

constexpr int kMaxDevices = 16;

// Zero if Vulkan is missing.
int device_count() noexcept;
// For each GPU that cannot be used, its name and the reason.
const std::vector<std::string>& rejections();
// These throw, saying why, if there is no such device.
const Adapter& adapter(int index);
queue::Queue& open(int index);
// With all its features, and a tuner that surveys. It must not be open yet.
void open_to_tune(int index);

// These start nothing.
queue::Queue* if_open(int index) noexcept;
std::vector<queue::Queue*> open_queues();
// Waits for all work, before the process exits. It raises no error, since nobody is left to handle one.
void drain() noexcept;
// After that, prints the faults that nobody has heard of, and says whether there were any.
bool report_unheard_faults() noexcept;
// Ends the process with a failing status. For a handler of `atexit`, which has no other way to change it.
[[noreturn]] void exit_in_failure() noexcept;
// Whether this process was forked from one that had opened a GPU. It must then leave all queues alone.
bool in_bad_fork() noexcept;

}  // namespace anygpu::vulkan
