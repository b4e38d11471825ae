// The threads that kernels share, and their scratch memory.
#pragma once

#include "calls.h"

void set_threads(Int count);
Int thread_count();
void run_tasks(Int count, void (*task)(const void* context, Int index), const void* context);

// Calls task(0) to task(count - 1), on several threads if that repays waking them. `cycles` is a
// rough total. A thread takes consecutive indices for as long as it can.
template <class Task>
void parallel(Int count, Int cycles, const Task& task) {
    constexpr Int WORTH_SHARING = 8000;
    auto call = [](const void* context, Int index) { (*static_cast<const Task*>(context))(index); };
    if (count > 1 && cycles >= WORTH_SHARING) return run_tasks(count, call, &task);
    for (Int index = 0; index < count; index++) call(&task, index);
}

// Uses that can be alive together on one thread.
enum class Scratch { inputs, hidden, schedule, task, scales, count };

// This thread's buffer for one use, aligned to a cache line. Growing it loses its contents.
void* scratch_bytes(Scratch use, Int bytes);

template <class T>
T* scratch(Scratch use, Int count) {
    return static_cast<T*>(scratch_bytes(use, count * sizeof(T)));
}

// Waits actively for a moment, giving way to any other thread that wants the core.
class Patience {
  public:
    explicit Patience(Int microseconds) : microseconds_(microseconds) {}
    // False once it is time to sleep instead.
    bool spin();

  private:
    Int microseconds_, spins_ = 0, deadline_ = 0;
};

Int now_microseconds();
